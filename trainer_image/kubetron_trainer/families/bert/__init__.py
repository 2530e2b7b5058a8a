"""BERT's model and masked samples."""
