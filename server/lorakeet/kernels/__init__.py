"""Triton kernels and their PyTorch counterparts, behind one interface."""
