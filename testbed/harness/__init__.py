"""Starts real Triton servers and Tidegate's own programs on loopback, for tests and benchmarks."""
