"""One file a format: files to documents."""
