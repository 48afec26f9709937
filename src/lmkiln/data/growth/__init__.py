"""A corpus that grows: which documents a run has seen, and training on the others."""
