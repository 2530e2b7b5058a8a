"""Refuses at `kubectl apply` what the controller would refuse. The controller checks again."""
