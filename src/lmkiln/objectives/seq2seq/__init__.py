"""Writing an output for an input."""
