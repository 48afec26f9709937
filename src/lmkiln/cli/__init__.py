"""Parses arguments and prints results. Nothing here imports torch before a command runs."""
