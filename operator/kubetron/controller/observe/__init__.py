"""Reads and writes what one reconcile needs from the cluster and the launchers."""
