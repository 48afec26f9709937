"""What a checkpoint holds, its format, and when it is written."""
