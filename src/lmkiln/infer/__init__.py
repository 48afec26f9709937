"""Using a trained model: sampling, decoding, retrieval scores and the index of vectors."""
