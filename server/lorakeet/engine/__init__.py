"""The engine: scheduling, the KV cache, adapter memory, sampling, CUDA graphs and tensor parallelism."""
