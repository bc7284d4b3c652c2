"""The Kubernetes operator of Lorakeet."""
