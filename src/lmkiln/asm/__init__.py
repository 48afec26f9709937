"""Binaries and listings as functions of tokens. A binary is read, and never run."""
