"""Event tables, sorted into each user's history."""
