"""Starts the trainer and its tools with no Kubernetes."""
