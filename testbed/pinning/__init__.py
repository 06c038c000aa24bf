"""Records what a release offers and stores, and finds what today's programs have lost of it."""
