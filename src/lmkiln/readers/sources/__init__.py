"""Turns what a user gives as DATA into sources: files, members of archives, downloads, copies."""
