"""Vectors of texts, and search by them."""
