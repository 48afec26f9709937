"""Vocabularies: building, saving and applying them."""
