"""Admission for `placer: kubetron`: all of a run's pods get a node, or none does."""
