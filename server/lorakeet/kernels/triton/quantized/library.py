"""The routes for many rows, which use a library's matmul: torch's FP8 one, or cuBLAS's 16-bit one."""

import functools
import logging

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.quantized import FP8, Fp8Weight, QuantizedWeight
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.quantized.inputs import FP8_GROUP, Fp8Input
from lorakeet.kernels.triton.quantized.operands import fitted, operands
from lorakeet.kernels.triton.quantized.tiles import (
    at_true_size,
    dequantize_tile,
    load_values,
    scale_index,
    value_pointers,
)

logger = logging.getLogger(__name__)

_DEQUANTIZE = LaunchConfig(block_n=32, block_k=256)


@triton.jit
def dequantize_kernel(
    w: tl.tuple, out_ptr: tl.tensor, out_features: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """One program writes one tile of out, [out_features, stored inputs]."""
    blocks = tl.cdiv(w.num_inputs, BLOCK_K)
    row = tl.program_id(0) // blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    read_row, k_start = tl.minimum(row, out_features - 1), tl.program_id(0) % blocks * BLOCK_K
    row_ptrs = value_pointers(w, 0, read_row, out_features, k_start)
    values = load_values(w, row_ptrs, 0, w.num_inputs - k_start, BLOCK_K, False, "")
    spans = k_start + tl.arange(0, BLOCK_K // w.SPAN)[None, :] * w.SPAN
    index = scale_index(w, 0, read_row[:, None], out_features, spans)
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    tile = at_true_size(w, dequantize_tile(w, values, index, None, dtype), dtype)
    k = k_start + tl.arange(0, BLOCK_K)[None, :]
    mask = (row[:, None] < out_features) & (k < w.num_inputs)
    tl.store(out_ptr + row[:, None].to(tl.int64) * w.num_inputs + k, tile, mask)


def dequantize(gpu: Gpu, weight: QuantizedWeight, x: Tensor) -> Tensor:
    """The matrix for x, with its columns in their stored order."""
    out, config = x.new_empty(len(weight), x.shape[1]), fitted(_DEQUANTIZE, weight, x.element_size())
    gpu.launch(
        dequantize_kernel,
        triton.cdiv(len(out), config.block_n) * triton.cdiv(x.shape[1], config.block_k),
        w=operands(weight, x, config),
        out_ptr=out,
        out_features=len(out),
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
    )
    return out


def scaled_mm(
    x: Fp8Input, weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    """The result has x's rows of padding."""
    by_block = len(weight.scales) > 1
    # cuBLAS takes the scales of blocks with the groups adjacent, and adds no bias to their product.
    scales = weight.scales.T.contiguous().T if by_block else weight.scales
    x_scales = x.scales_ptr.T if by_block else x.scales_ptr.view(-1, 1)
    out = torch._scaled_mm(
        x.values_ptr, weight.values.T, x_scales, scales, None if by_block else bias, out_dtype=dtype, out=out
    )
    return out.add_(bias) if by_block and bias is not None else out


def has_scaled_mm(weight: Fp8Weight, dtype: torch.dtype) -> bool:
    """For a weight that `takes_fp8_input`."""
    (out_features, in_features), by_block = weight.shape, len(weight.scales) > 1
    if by_block:
        # Releases of torch disagree on the scales' padding, unless the groups are a multiple of four.
        fits = weight.rows_per_scale == FP8_GROUP and out_features % 128 == 0 and in_features % 512 == 0
    else:
        fits = weight.rows_per_scale == 1 and out_features % 16 == 0
    return fits and _scaled_mm_works(weight.values.device, dtype, by_block)


@functools.cache
def _scaled_mm_works(device: torch.device, dtype: torch.dtype, by_block: bool) -> bool:
    """It is private to torch, and what it supports depends on the GPU and on CUDA, so it is tried once."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return (torch.rand(shape, generator=generator, device="cpu") + 0.25).to(dtype).to(device)

    num_groups, rows_per_scale = (4, FP8_GROUP) if by_block else (1, 1)
    weight = Fp8Weight(
        shape=(256, 512),
        values=random(256, 512, dtype=FP8),
        scales=random(num_groups, 256 // rows_per_scale),
        group_size=512 // num_groups,
        rows_per_scale=rows_per_scale,
    )
    x = Fp8Input.empty(80, weight)._replace(
        values_ptr=random(80, 512, dtype=FP8), scales_ptr=random(num_groups, 80)
    )
    bias = random(256, dtype=dtype) * 100
    plain_x = x.values_ptr.float() * x.scales_ptr.T.repeat_interleave(weight.group_size, 1)
    wanted = plain_x @ weight.dequantize(torch.float32).T + bias
    try:
        result = scaled_mm(x, weight, bias, dtype, bias.new_empty(80, 256))
        fault = None if torch.allclose(result.float(), wanted, rtol=0.02) else "its result is wrong"
    except (RuntimeError, ValueError) as error:
        fault = str(error).partition("\n")[0]
    if fault:
        logger.info("FP8 prefill uses Triton's kernel, since torch._scaled_mm cannot be used here: %s", fault)
    return not fault
