"""Using a trained model: sampling and decoding."""
