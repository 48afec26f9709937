"""One file a family, in plain single-device PyTorch, with its Hugging Face layout."""
