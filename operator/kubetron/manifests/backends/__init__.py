"""The kinds of workload that keep a run's pods alive."""
