"""A user's own dataset and loss."""
