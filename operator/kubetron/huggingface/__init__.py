"""Hugging Face's config.json and hub, for the command, the rules and the trainer alike."""
