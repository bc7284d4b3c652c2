"""The base model's matmuls.

torch multiplies float32 on a CPU with MKL. On AMD's CPUs, MKL is slow for the few rows of a decode step, and
does not divide fewer than 8 among threads. Other routes are taken there, where they were measured to be
faster (docs/performance.md). All of them read the weight as it is, so it is never repacked or held twice.
"""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.quantized import Weight, dequantize

_MKL_ON_AMD = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
_MAX_ROWS = 32
"""With more, MKL is about as fast."""
_ROW_MULTIPLE = 8
"""oneDNN compiles and keeps a kernel for each shape, which takes 1 ms and 0.6 MB. So rows are padded."""
_MIN_WEIGHT_SIZE = 1 << 19
"""For fewer elements, a call to oneDNN costs more than it saves."""
_DEQUANTIZED_SIZE = 1 << 20
"""A quantized weight is multiplied this many elements at a time, so that they stay in the CPU's cache."""


def matmul(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, for x of [rows, inputs]."""
    if not isinstance(weight, Tensor):
        return _quantized_matmul(x, weight, bias)
    if _MKL_ON_AMD and x.is_cpu and x.dtype == torch.float32 and (out := _few_rows(x, weight)) is not None:
        return out if bias is None else out.add_(bias)
    return functional.linear(x, weight, bias)


def _quantized_matmul(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    step = max(_DEQUANTIZED_SIZE // x.shape[1], 1)
    chunks = (dequantize(weight, x.dtype, slice(row, row + step)) for row in range(0, len(weight), step))
    out = torch.cat([matmul(x, chunk.contiguous()) for chunk in chunks], dim=1)
    return out if bias is None else out.add_(bias)


def _few_rows(x: Tensor, weight: Tensor) -> Tensor | None:
    """None where torch's own route is the fastest.

    With the operands swapped, both libraries stream the weight once, and repack only the small x.
    """
    num_rows = len(x)
    if 1 < num_rows <= 4:
        return weight.mm(x.T).T.contiguous()
    if 4 < num_rows <= _MAX_ROWS and weight.numel() >= _MIN_WEIGHT_SIZE:
        padded = functional.pad(x, (0, 0, 0, -num_rows % _ROW_MULTIPLE))
        return _onednn_linear(weight, padded).T[:num_rows].contiguous()
    return None


def _onednn_linear(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T."""
    out: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return out
