"""The controller: it observes the cluster and the pods, and carries out what `plan` and `render` decide.

A change travels through `main` (kopf's watches), `controller`, `cache`, `worker`, `reconciler` and
`status_writer`, in that order. docs/architecture.md follows it step by step.
"""
