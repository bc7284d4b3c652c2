"""Conversions from and to float8_e4m3fn, held as uint8: before Ada, Triton refuses the type itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import quantized
from lorakeet.kernels.triton.quantized.ptx import E4M3

FP8_MAX = tl.constexpr(quantized.FP8_MAX)


def as_bytes(tensor: Tensor) -> Tensor:
    """A tensor as the kernels take it. Only FP8 changes."""
    return tensor.view(torch.uint8) if tensor.dtype == quantized.FP8 else tensor


@triton.jit
def from_fp8(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exact. A tile that is not FP8 is returned as it is."""
    if x.dtype != tl.uint8:
        return x
    elif dtype == tl.float32:  # noqa: RET505
        bits = (x.to(tl.int8, bitcast=True).to(tl.int32) << 7 & ~0x4000).to(tl.int16)
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        bits = tl.inline_asm_elementwise(E4M3[dtype.is_bf16()], "=r,h", [x], tl.int16, is_pure=True, pack=2)
        return bits.to(dtype, bitcast=True)


@triton.jit
def to_stored(x: tl.tensor, ptrs: tl.tensor) -> tl.tensor:
    """float32 x, ready to be stored at `ptrs`. For FP8 it saturates, and rounds to nearest even."""
    if ptrs.dtype.element_ty != tl.uint8:
        return x
    else:  # noqa: RET505
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        # The last place of 2 ** 14 is FP8's smallest step, so the addition rounds to it.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
