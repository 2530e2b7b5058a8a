"""Starts a run with no Kubernetes."""
