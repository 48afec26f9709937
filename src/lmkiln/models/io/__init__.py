"""Models as files: Hugging Face folders, Keras weights and GGUF."""
