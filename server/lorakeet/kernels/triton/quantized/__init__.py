"""Quantized weights and the FP8 KV cache. `kernels.quantized` defines their layouts."""
