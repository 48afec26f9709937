"""What the objectives on plain text share."""
