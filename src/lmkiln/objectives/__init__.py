"""One file or folder an objective. table.py lists them."""
