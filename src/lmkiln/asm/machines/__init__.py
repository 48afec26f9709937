"""One file an architecture: how its code is decoded, spelt as tokens and lifted to operations."""
