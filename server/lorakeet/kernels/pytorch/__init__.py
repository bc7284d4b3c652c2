"""The operations in plain PyTorch: the CPU back end, and the yardstick of the Triton kernels."""
