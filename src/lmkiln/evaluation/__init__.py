"""Scores of outputs and of rankings."""
