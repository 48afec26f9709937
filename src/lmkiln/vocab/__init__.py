"""Vocabularies: building, loading, saving and applying them."""
