"""Using a trained model: sampling, decoding, beam search and the vector index."""
