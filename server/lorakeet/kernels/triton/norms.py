"""Norms that stand apart from the residual: Gemma 4's, and the sums for a QK-norm that spans all heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Norm, Partials
from lorakeet.kernels.kv_cache import AttentionHeads
from lorakeet.kernels.triton.adapter_table import ENTRY_GAIN, RowAdapters, load_adapter_vector
from lorakeet.kernels.triton.elementwise import row_tiling
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.partials import load_partials
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait

_BLOCK_LAYERS = 8


@triton.jit
def mean_square(x: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Along the last dimension, whose padding is zeros."""
    return tl.sum(x * x, len(x.shape) - 1, keep_dims=len(x.shape) > 1) / size


@triton.jit(
    do_not_specialize=[
        "a_partial_stride",
        "a_row_stride",
        "a_module",
        "b_partial_stride",
        "b_row_stride",
        "b_module",
    ]
)
def norm_and_sum(
    a_ptr: tl.tensor,
    a_partial_stride: tl.tensor,
    a_row_stride: tl.tensor,
    a_weight_ptr: tl.tensor,
    a_module: tl.tensor,
    a_eps: tl.tensor,
    b_ptr: tl.tensor,
    b_partial_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_weight_ptr: tl.tensor,
    b_module: tl.tensor,
    b_eps: tl.tensor,
    out_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    size: tl.tensor,
    A_PARTIALS: tl.constexpr,
    B_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program normalizes one row of a and of b, and adds them. Strides count rows."""
    pdl_launch_dependents(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = columns < size
    a_weight, b_weight = tl.load(a_weight_ptr + columns, mask), tl.load(b_weight_ptr + columns, mask)
    a_weight = load_adapter_vector(a_weight, adapters_ptr, pool_ptr, row, a_module, columns, mask, ENTRY_GAIN)
    b_weight = load_adapter_vector(b_weight, adapters_ptr, pool_ptr, row, b_module, columns, mask, ENTRY_GAIN)
    pdl_wait(PDL)
    a = load_partials(a_ptr, row * a_row_stride * size + columns, mask, a_partial_stride * size, A_PARTIALS)
    b = load_partials(b_ptr, row * b_row_stride * size + columns, mask, b_partial_stride * size, B_PARTIALS)
    a *= tl.rsqrt(mean_square(a, size) + a_eps) * a_weight
    b *= tl.rsqrt(mean_square(b, size) + b_eps) * b_weight
    tl.store(out_ptr + row * size + columns, a + b, mask)


def sum_normed(
    gpu: Gpu, adapters: RowAdapters, updates: tuple[Partials, Partials], norms: tuple[Norm, Norm]
) -> Partials:
    _, num_rows, size = updates[0].shape
    out, arguments = updates[0].new_empty(1, num_rows, size), row_tiling(size)
    for name, update, norm in zip("ab", updates, norms, strict=True):
        arguments |= {
            f"{name}_ptr": update,
            f"{name}_partial_stride": update.stride(0) // size,
            f"{name}_row_stride": update.stride(1) // size,
            f"{name}_weight_ptr": norm.weight,
            f"{name}_module": norm.module,
            f"{name}_eps": norm.eps,
            f"{name.upper()}_PARTIALS": len(update),
        }
    gpu.launch(
        norm_and_sum,
        num_rows,
        out_ptr=out,
        adapters_ptr=adapters.addresses,
        pool_ptr=adapters.pool,
        size=size,
        **arguments,
    )
    return out


@triton.jit(do_not_specialize=["module", "num_rows"])
def norm_per_layer_inputs(
    projected_ptr: tl.tensor,
    embedded_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    module: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    num_rows: tl.tensor,
    NUM_LAYERS: tl.constexpr,
    SIZE: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK_LAYERS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK_LAYERS of one row's layers. All three tensors are [rows, NUM_LAYERS, SIZE]."""
    pdl_launch_dependents(PDL)
    BLOCKS: tl.constexpr = (NUM_LAYERS + BLOCK_LAYERS - 1) // BLOCK_LAYERS
    row, column = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    layer = tl.program_id(0) % BLOCKS * BLOCK_LAYERS + tl.arange(0, BLOCK_LAYERS)[:, None]
    weight = tl.load(weight_ptr + column, column < SIZE)
    weight = load_adapter_vector(
        weight, adapters_ptr, pool_ptr, row, module, column, column < SIZE, ENTRY_GAIN
    )
    offsets, mask = (row * NUM_LAYERS + layer) * SIZE + column, (layer < NUM_LAYERS) & (column < SIZE)
    pdl_wait(PDL)
    x = load_partials(projected_ptr, offsets, mask, num_rows * (NUM_LAYERS * SIZE), NUM_PARTIALS)
    x = x * tl.rsqrt(mean_square(x, SIZE) + eps) * weight + scale * tl.load(embedded_ptr + offsets, mask)
    tl.store(out_ptr + offsets, x * 0.7071067811865476, mask)


def per_layer_inputs(
    gpu: Gpu, adapters: RowAdapters, projected: Partials, embedded: Tensor, norm: Norm, scale: float
) -> Tensor:
    (num_partials, num_rows, row_size), size = projected.shape, len(norm.weight)
    out = projected.new_empty(num_rows, num_layers := row_size // size, size)
    gpu.launch(
        norm_per_layer_inputs,
        num_rows * triton.cdiv(num_layers, _BLOCK_LAYERS),
        projected_ptr=projected,
        embedded_ptr=embedded,
        out_ptr=out,
        weight_ptr=norm.weight,
        module=norm.module,
        eps=norm.eps,
        scale=float(scale),
        adapters_ptr=adapters.addresses,
        pool_ptr=adapters.pool,
        num_rows=num_rows,
        NUM_LAYERS=num_layers,
        SIZE=size,
        NUM_PARTIALS=num_partials,
        BLOCK_LAYERS=_BLOCK_LAYERS,
        BLOCK=triton.next_power_of_2(size),
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def norm_qk_mean_squares(
    qkv_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    Q_SIZE: tl.constexpr,
    K_SIZE: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes the queries, or the keys, of one row. out is [rows, 2]."""
    pdl_launch_dependents(PDL)
    ROW_SIZE: tl.constexpr = Q_SIZE + 2 * K_SIZE
    row, is_key = (tl.program_id(0) // 2).to(tl.int64), tl.program_id(0) % 2
    columns, size = tl.arange(0, BLOCK), tl.where(is_key > 0, K_SIZE, Q_SIZE)
    pdl_wait(PDL)
    offsets = row * ROW_SIZE + is_key * Q_SIZE + columns
    x = load_partials(qkv_ptr, offsets, columns < size, num_rows * ROW_SIZE, NUM_PARTIALS)
    tl.store(out_ptr + tl.program_id(0), mean_square(x, size))


def qk_mean_squares(gpu: Gpu, qkv: Partials, heads: AttentionHeads) -> Tensor:
    (num_partials, num_rows, _), q_size = qkv.shape, heads.num_heads * heads.head_dim
    out = qkv.new_empty(num_rows, 2, dtype=torch.float32)
    gpu.launch(
        norm_qk_mean_squares,
        2 * num_rows,
        qkv_ptr=qkv,
        out_ptr=out,
        num_rows=num_rows,
        Q_SIZE=q_size,
        K_SIZE=heads.num_kv_heads * heads.head_dim,
        NUM_PARTIALS=num_partials,
        **row_tiling(q_size),
    )
    return out
