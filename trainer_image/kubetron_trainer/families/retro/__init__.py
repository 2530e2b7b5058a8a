"""RETRO: the model, its samples with their neighbors, and their index."""
