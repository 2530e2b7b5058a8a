"""A run's start from a model of Hugging Face's: its checks, its weights and the record of it."""
