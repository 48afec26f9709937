"""The training loop and its parts. It knows no model, vocabulary or file format."""
