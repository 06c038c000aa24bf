"""Measures Tidegate beside its peers on loopback. Run it with scripts/bench."""
