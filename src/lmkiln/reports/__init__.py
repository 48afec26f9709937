"""What is written about a run for people to read: its history, its page and its model card."""
