"""The step loop: scheduling, the KV cache, sampling, CUDA graphs and ranks."""
