"""A run's copy in an object store, `checkpoint.copyTo`: making it, and rebuilding a run from it. No torch."""
