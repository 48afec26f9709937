"""Chooses what the user left unset. All of it is pure: the hardware comes in as a value."""
