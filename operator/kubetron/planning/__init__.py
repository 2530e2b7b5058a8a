"""What can be known about a run before it takes a device."""
