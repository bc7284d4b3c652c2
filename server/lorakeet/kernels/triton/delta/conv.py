"""Prefill's elementwise ends: the causal convolution before the delta rule, and the gated norm after it."""

import triton
import triton.language as tl

from lorakeet.kernels.triton.adapter_table import ENTRY_GAIN, load_adapter_vector
from lorakeet.kernels.triton.delta.heads import gated_norm, l2_normalize
from lorakeet.kernels.triton.delta.plan import (
    CHUNK_COLUMNS,
    FIRST_ROW,
    NUM_ROWS,
    POSITION,
    ROWS_BEFORE,
    SOURCE,
)
from lorakeet.kernels.triton.elementwise import apply_activation


@triton.jit
def convolve_head(
    chunk_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    first_channel: tl.tensor,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    first_row, num_rows = tl.load(chunk_ptr + FIRST_ROW).to(tl.int64), tl.load(chunk_ptr + NUM_ROWS)
    position, rows_before = tl.load(chunk_ptr + POSITION), tl.load(chunk_ptr + ROWS_BEFORE)
    source = tl.load(chunk_ptr + SOURCE).to(tl.int64)
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    channel, mask = first_channel + column, (row < num_rows) & (column < SIZE)
    total = tl.zeros((CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(CONV_WIDTH):
        read = row + (tap + 1 - CONV_WIDTH)
        in_batch = read >= -rows_before
        ring_row = source * CONV_WIDTH + (position + read + CONV_WIDTH) % CONV_WIDTH
        ptrs = tl.where(
            in_batch, projected_ptr + (first_row + read) * ROW_SIZE, rings_ptr + ring_row * CHANNELS
        )
        x = tl.load(ptrs + channel, mask & (in_batch | (source >= 0)), other=0.0)  # [CHUNK, BLOCK]
        total += x.to(tl.float32) * tl.load(weight_ptr + tap * CHANNELS + channel, column < SIZE, other=0.0)
    out = apply_activation(total, "silu")
    tl.store(qkv_ptr + (first_row + row) * CHANNELS + channel, l2_normalize(out) if NORMALIZE else out, mask)


@triton.jit
def delta_conv(
    chunks_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program convolves one query, key or value head of one chunk, into qkv, [rows, CHANNELS].

    It only reads the rings. `delta_scan` writes them, once no chunk needs the old inputs.
    """
    ALL_HEADS: tl.constexpr = 2 * NUM_K_HEADS + NUM_V_HEADS
    chunk_ptr, head = chunks_ptr + tl.program_id(0) // ALL_HEADS * CHUNK_COLUMNS, tl.program_id(0) % ALL_HEADS
    if head < 2 * NUM_K_HEADS:
        convolve_head(
            chunk_ptr, projected_ptr, rings_ptr, weight_ptr, qkv_ptr, head * K_DIM,
            K_DIM, CHANNELS, ROW_SIZE, CONV_WIDTH, CHUNK, BLOCK_K, NORMALIZE=True,
        )  # fmt: skip
    else:
        convolve_head(
            chunk_ptr, projected_ptr, rings_ptr, weight_ptr, qkv_ptr, CHANNELS - (ALL_HEADS - head) * V_DIM,
            V_DIM, CHANNELS, ROW_SIZE, CONV_WIDTH, CHUNK, BLOCK_V, NORMALIZE=False,
        )  # fmt: skip


@triton.jit(do_not_specialize=["first_row", "module"])
def delta_norm(
    projected_ptr: tl.tensor,
    out_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    module: tl.tensor,
    eps: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    first_row: tl.tensor,
    NUM_V_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program applies the gated norm to BLOCK_HEADS value heads of one row, in place."""
    BLOCKS: tl.constexpr = (NUM_V_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (first_row + tl.program_id(0) // BLOCKS).to(tl.int64)
    head = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_V)[None, :]
    weight = tl.load(norm_weight_ptr + column, column < V_DIM, other=0.0)
    weight = load_adapter_vector(
        weight, adapters_ptr, pool_ptr, row, module, column, column < V_DIM, ENTRY_GAIN
    )
    offsets, mask = head * V_DIM + column, (head < NUM_V_HEADS) & (column < V_DIM)
    out_ptrs = out_ptr + row * (NUM_V_HEADS * V_DIM) + offsets
    x = tl.load(out_ptrs, mask, other=0.0).to(tl.float32)  # [BLOCK_HEADS, BLOCK_V]
    z = tl.load(projected_ptr + row * ROW_SIZE + CHANNELS + offsets, mask, other=0.0).to(tl.float32)
    tl.store(out_ptrs, gated_norm(x, z, weight, eps, V_DIM), mask)
