"""Triton kernels and their PyTorch reference implementations, behind one interface."""
