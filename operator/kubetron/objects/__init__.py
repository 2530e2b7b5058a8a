"""Typed views of the Kubernetes objects that the controller and the command read."""
