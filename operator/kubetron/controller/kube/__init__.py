"""Plumbing for the Kubernetes API: the client, the cache, the work queue, the lease and events."""
