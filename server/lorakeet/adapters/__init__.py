"""Takes a LoRA adapter from its files to device memory: reads, validates, packs and uploads it."""
