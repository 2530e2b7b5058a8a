"""`parallelism.auto`: the fastest layout that fits."""
