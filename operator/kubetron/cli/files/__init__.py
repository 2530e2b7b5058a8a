"""A run's files in the cluster: `kubetron cp`, `tensorboard` and `delete`."""
