"""What the front end reports at /metrics."""
