"""Hugging Face's weights: how they map to ours, and a run's start from them."""
