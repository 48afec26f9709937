"""Labels or a number for a text, or for two."""
