"""One file an objective: tokens to examples to a loss, and its metrics."""
