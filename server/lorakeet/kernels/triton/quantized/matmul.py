"""The base matmul for a quantized weight: the program that LoRA is fused beside, and a kernel of it alone."""

import triton
import triton.language as tl

from lorakeet.kernels.triton.partials import k_range
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2, prefetch_l2_line
from lorakeet.kernels.triton.quantized.tiles import quantized_matmul_tile, scale_index, value_pointers

PREFETCH_BYTES = tl.constexpr(512)
"""Of each weight row, before the previous kernel has ended."""
ROW_TILES_TOGETHER = tl.constexpr(8)
"""Programs that run at once cover this many tiles of rows, so that x and the weight both hit L2."""


@triton.jit
def prefetch_start(
    w: tl.tuple, column: tl.tensor, out_features: tl.tensor, k_start: tl.tensor, k_length: tl.tensor
) -> None:
    row_ptrs = value_pointers(w, 0, column, out_features, k_start)
    COLUMNS: tl.constexpr = PREFETCH_BYTES if w.FORMAT == "fp8" else 2 * PREFETCH_BYTES
    prefetch_l2(row_ptrs, tl.minimum(COLUMNS, k_length) // (1 if w.FORMAT == "fp8" else 4))
    # Neighbouring rows' scales share a line, so they take turns among the first eight groups.
    index = scale_index(w, 0, column, out_features, k_start + column % 8 * w.GROUP_SIZE)
    prefetch_l2_line(w.scales_ptr + index)
    if w.zeros_ptr is not None:
        prefetch_l2_line(w.zeros_ptr + index)


@triton.jit
def quantized_matmul_program(
    program: tl.tensor,
    w: tl.tuple,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_row: tl.tensor,
    num_rows: tl.tensor,
    out_features: tl.tensor,
    out_stride: tl.tensor,
    split_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes BLOCK_N outputs of BLOCK_M rows, over one K split. out is [split_k, rows, out_stride]."""
    split = program % split_k
    column, row = program // split_k * BLOCK_N + tl.arange(0, BLOCK_N), first_row + tl.arange(0, BLOCK_M)
    k_start, k_length = k_range(split, split_k, w.num_inputs, BLOCK_K)
    read_column = tl.minimum(column, out_features - 1)
    if PDL and EVEN_K:
        prefetch_start(w, read_column, out_features, k_start, k_length)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    # Tiles of rows share the weights, which should then stay in L2.
    EVICTION: tl.constexpr = "evict_first" if BLOCK_M < 128 else ""
    acc = quantized_matmul_tile(
        w, 0, read_column, out_features, row, row < num_rows, k_start, k_length, BLOCK_K, EVEN_K, EVICTION
    )
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + column, (column < out_features) & (split == 0), other=0.0)[:, None]
    out_ptrs = out_ptr + (split * num_rows + row[None, :]).to(tl.int64) * out_stride + column[:, None]
    tl.store(out_ptrs, acc, (row[None, :] < num_rows) & (column[:, None] < out_features))


@triton.jit(do_not_specialize=["num_rows", "split_k"])
def matmul_quantized_kernel(
    w: tl.tuple,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_features: tl.tensor,
    out_stride: tl.tensor,
    split_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program is a `quantized_matmul_program`, for any number of rows."""
    per_band = ROW_TILES_TOGETHER * tl.cdiv(out_features, BLOCK_N) * split_k
    first_tile, program = tl.program_id(0) // per_band * ROW_TILES_TOGETHER, tl.program_id(0) % per_band
    num_tiles = tl.minimum(tl.cdiv(num_rows, BLOCK_M) - first_tile, ROW_TILES_TOGETHER)
    quantized_matmul_program(
        program // num_tiles, w, bias_ptr, out_ptr, (first_tile + program % num_tiles) * BLOCK_M, num_rows,
        out_features, out_stride, split_k, BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, PDL,
    )  # fmt: skip
