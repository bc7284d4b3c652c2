"""Lorakeet serves many LoRA adapters of one base model."""
