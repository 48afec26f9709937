"""What changed between two binaries, function by function."""
