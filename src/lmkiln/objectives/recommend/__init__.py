"""Recommending the next item of a user's history."""
