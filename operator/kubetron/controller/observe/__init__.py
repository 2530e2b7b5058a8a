"""Gathers what one reconcile needs to know from the cluster, the launchers and the gang scheduler."""
