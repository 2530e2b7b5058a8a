"""What the operator tells Prometheus and the log collector."""
