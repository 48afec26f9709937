"""The token store: its format, its writers and its place in the cache."""
