"""The shell that observes the cluster and the pods, and acts on what `plan` and `render` decide."""
