"""The run's folder on its volume. Nothing here imports torch."""
