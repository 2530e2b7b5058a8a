"""What runs in the pods: a launcher, and workers that train with megatron-core."""
