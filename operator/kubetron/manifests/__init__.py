"""The Kubernetes objects of a launch, as pure functions of it."""
