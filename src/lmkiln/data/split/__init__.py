"""The held-out split, and the fingerprints by which it finds copies."""
