"""Building, loading, saving and applying tokenizers."""
