"""A network of the user's own, from ids to logits, as a decoder."""
