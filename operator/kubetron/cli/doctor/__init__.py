"""`kubetron doctor`: has the trainer measure a cluster or this machine, and judges the figures."""
