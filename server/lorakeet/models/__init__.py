"""Base models: their shapes, weights and forward pass."""
