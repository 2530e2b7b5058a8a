"""GPT: the decoder-only model, and its samples."""
