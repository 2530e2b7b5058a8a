"""RETRO's model, samples and index."""
