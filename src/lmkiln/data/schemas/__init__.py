"""What a record holds. One file a schema."""
