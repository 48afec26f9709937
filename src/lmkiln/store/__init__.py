"""The token store, the held-out part and the order of examples."""
