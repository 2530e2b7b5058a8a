"""RETRO's data: chunks of text with their neighbors, from an index of ours or from NeMo 1's files."""
