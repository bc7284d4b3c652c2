"""Compiles Triton kernels for a card that is not here. It needs a process without the interpreter."""

import triton
from triton.backends.compiler import GPUTarget


class _AbsentCard:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        return self._architecture

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(architecture):
    """From now on a launch only compiles. Returns the kernels, by their hashes, as they come."""
    kernels = {}

    def bind(function, grid):
        def launch(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel

        return launch

    triton.runtime.driver.set_active(_AbsentCard(architecture))
    triton.JITFunction.__getitem__ = bind
    return kernels
