"""BERT: the encoder, and its masked samples."""
