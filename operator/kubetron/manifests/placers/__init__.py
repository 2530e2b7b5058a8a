"""The schedulers that give a run's pods their nodes."""
