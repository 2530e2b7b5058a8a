"""The commands that look at a run in a cluster. They only read."""
