"""The operations in plain PyTorch: the CPU back end, and the reference for the Triton kernels' tests."""
