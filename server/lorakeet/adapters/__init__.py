"""Adapters from their files to device memory: read, check, pack and keep."""
