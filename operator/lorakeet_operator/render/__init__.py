"""Pure functions: a resource in, Kubernetes objects out."""
