"""LoRA's shrink (x @ A.T) and expand (that @ B.T), as persistent kernels over the plan of `lora_plan`.

A shrink item is one job, for one module, over one K split. An expand item is one tile, for one span of one
module's outputs; it adds the K splits in a fixed order. The fused matmul runs the same items.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Linear
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora_plan import (
    DECODE,
    NUM_JOBS,
    NUM_TILES,
    LoraWork,
    Tiling,
    count_outputs,
    count_spans,
    load_work,
    locate_span,
    module_arguments,
)
from lorakeet.kernels.triton.partials import k_range
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait

JOB_RANKS = tl.constexpr(DECODE.job_ranks)
MAX_K_SPLITS = tl.constexpr(8)
WIDE_RANK_BLOCK = tl.constexpr(64)
"""Expand takes ranks above JOB_RANKS this many at a time."""


@triton.jit
def count_k_splits(num_shrinks: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """With few adapters, shrink uses split-K so that every program has work."""
    return tl.minimum(tl.maximum(num_programs // tl.maximum(num_shrinks, 1), 1), MAX_K_SPLITS)


@triton.jit
def shrink_tile(
    x_ptrs: tl.tensor,
    row_mask: tl.tensor,
    a_ptr: tl.tensor,
    num_ranks: tl.tensor,
    in_features: tl.tensor,
    k_length: tl.tensor,
    BLOCK_RANK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_RANK]: the rows at `x_ptrs`, [rows, 1], times A's rows at `a_ptr`, over `k_length`."""
    rank, k = tl.arange(0, BLOCK_RANK)[None, :], tl.arange(0, BLOCK_K)
    x_ptrs, a_ptrs = x_ptrs + k[None, :], a_ptr + rank * in_features + k[:, None]
    acc = tl.zeros((x_ptrs.shape[0], BLOCK_RANK), tl.float32)
    for block in tl.range(tl.cdiv(k_length, BLOCK_K), num_stages=NUM_STAGES):
        start = block * BLOCK_K
        x = tl.load(x_ptrs + start, row_mask & (k[None, :] < k_length - start), other=0.0)  # [rows, BLOCK_K]
        a = tl.load(a_ptrs + start, (rank < num_ranks) & (k[:, None] < k_length - start), other=0.0)
        acc = tl.dot(x, a, acc, input_precision="ieee")
    return acc


@triton.jit
def expand_tile(
    shrunk: tl.tensor,
    out_ptrs: tl.tensor,
    row_mask: tl.tensor,
    b_ptr: tl.tensor,
    b_strides: tl.tuple,
    num_ranks: tl.tensor,
    columns: tl.tuple,
    scale: tl.tensor,
    accumulate: tl.tensor,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    MAY_ACCUMULATE: tl.constexpr,
) -> None:
    """shrunk, [rows, ranks], times a range of B's outputs, stored in or added to the rows at `out_ptrs`.

    `b_strides` are by output and by rank.
    """
    start, end = columns
    shrunk, rank = shrunk.to(b_ptr.dtype.element_ty), tl.arange(0, shrunk.shape[1])[:, None]
    for block in tl.range(tl.cdiv(end - start, BLOCK_N), num_stages=NUM_STAGES):
        column = start + block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        b_ptrs = b_ptr + (column * b_strides[0] + rank * b_strides[1])
        b = tl.load(b_ptrs, (rank < num_ranks) & (column < end), other=0.0)  # [ranks, BLOCK_N]
        result = tl.dot(shrunk, b, input_precision="ieee") * scale
        if MAY_ACCUMULATE:
            result += tl.load(out_ptrs + column, row_mask & (column < end) & accumulate, other=0.0)
        tl.store(out_ptrs + column, result, row_mask & (column < end))


@triton.jit
def locate_shrink(
    item: tl.tensor,
    k_splits: tl.tensor,
    jobs_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    in_features: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tuple:
    """A shrink item's first row and number of rows; its part of A and the ranks left; its range of K."""
    first_row, num_rows, adapter, first_rank = load_work(jobs_ptr, item // (k_splits * num_modules))
    a_ptr, rank, _ = load_entry(pool_ptr, adapter, module + item // k_splits % num_modules, ENTRY_A)
    k_start, k_length = k_range(item % k_splits, k_splits, in_features, BLOCK_K)
    a_ptr += first_rank * in_features + k_start
    return first_row, num_rows, a_ptr, rank - first_rank, k_start, k_length


@triton.jit
def shrink_item(
    item: tl.tensor,
    k_splits: tl.tensor,
    x_ptr: tl.tensor,
    jobs_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    in_features: tl.tensor,
    TILE_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    first_row, num_rows, a_ptr, num_ranks, k_start, k_length = locate_shrink(
        item, k_splits, jobs_ptr, pool_ptr, module, num_modules, in_features, BLOCK_K
    )
    if num_ranks > 0:
        row = tl.arange(0, TILE_ROWS)[:, None]
        x_ptrs = x_ptr + (first_row + row).to(tl.int64) * in_features + k_start
        acc = shrink_tile(
            x_ptrs, row < num_rows, a_ptr, num_ranks, in_features, k_length, JOB_RANKS, BLOCK_K, NUM_STAGES
        )
        offsets = (item * TILE_ROWS + row) * JOB_RANKS + tl.arange(0, JOB_RANKS)[None, :]
        tl.store(shrunk_ptr + offsets, acc, row < num_rows)


@triton.jit
def choose_span(
    num_tiles: tl.tensor, num_programs: tl.tensor, sizes: tl.tuple, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The outputs of one expand item, such that each program gets about one item."""
    outputs = tl.cdiv(count_outputs(sizes), tl.maximum(num_programs // num_tiles, 1))
    return tl.cdiv(outputs, BLOCK_N) * BLOCK_N


@triton.jit
def load_shrunk(
    shrunk_ptr: tl.tensor,
    job_stride: tl.tensor,
    k_splits: tl.tensor,
    num_rows: tl.tensor,
    first_rank: tl.tensor,
    num_ranks: tl.tensor,
    TILE_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> tl.tensor:
    """[TILE_ROWS, BLOCK_RANK] of one tile and module, summed over the K splits. The loads bypass L1, since
    in the fused matmul other SMs have just written these."""
    row, offset = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, BLOCK_RANK)[None, :]
    rank = first_rank + offset
    ptrs = shrunk_ptr + rank // JOB_RANKS * job_stride + row * JOB_RANKS + rank % JOB_RANKS
    mask = (row < num_rows) & (offset < num_ranks)
    total = tl.load(ptrs, mask, other=0.0, cache_modifier=".cg")
    # Unrolled, the loads overlap; but larger tiles do not have the registers for that.
    if TILE_ROWS * BLOCK_RANK > JOB_RANKS * JOB_RANKS:
        for split in range(1, k_splits):
            total += tl.load(ptrs + split * TILE_ROWS * JOB_RANKS, mask, other=0.0, cache_modifier=".cg")
    else:
        for split in tl.static_range(1, MAX_K_SPLITS):
            split_ptrs = ptrs + split * TILE_ROWS * JOB_RANKS
            total += tl.load(split_ptrs, mask & (split < k_splits), other=0.0, cache_modifier=".cg")
    return total


@triton.jit
def expand_item(
    item: tl.tensor,
    span: tl.tensor,
    k_splits: tl.tensor,
    out_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    sizes: tl.tuple,
    TILE_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """Without ACCUMULATE the output is overwritten, with zeros where a row has no LoRA."""
    num_spans = count_spans(sizes, span)
    first_row, num_rows, adapter, first_job = load_work(tiles_ptr, item // num_spans)
    which, first_column, size, start = locate_span(item % num_spans, sizes, span)
    b_ptr, rank, scale = load_entry(pool_ptr, adapter, module + which, ENTRY_B)
    row, row_stride = tl.arange(0, TILE_ROWS)[:, None], count_outputs(sizes)
    out_ptr += first_row.to(tl.int64) * row_stride + first_column
    shrunk_ptr += (first_job * num_modules + which) * k_splits * TILE_ROWS * JOB_RANKS
    job_stride = num_modules * k_splits * TILE_ROWS * JOB_RANKS
    columns, aligned = (start, tl.minimum(start + span, size)), aligned_ranks(rank)
    if (rank == aligned) & (rank <= JOB_RANKS):
        if (rank > 0) | (not ACCUMULATE):
            small = load_shrunk(shrunk_ptr, job_stride, k_splits, num_rows, 0, aligned, TILE_ROWS, JOB_RANKS)
            expand_tile(
                small, out_ptr + row * row_stride, row < num_rows, b_ptr, (aligned, 1), aligned, columns,
                scale, ACCUMULATE, BLOCK_N, NUM_STAGES, ACCUMULATE,
            )  # fmt: skip
    else:
        for first in range(0, aligned, WIDE_RANK_BLOCK):
            wide = load_shrunk(
                shrunk_ptr, job_stride, k_splits, num_rows, first, aligned - first, TILE_ROWS, WIDE_RANK_BLOCK
            )
            expand_tile(
                wide, out_ptr + row * row_stride, row < num_rows, b_ptr + first, (aligned, 1),
                aligned - first, columns, scale, (first > 0) | ACCUMULATE, 64, NUM_STAGES, True,
            )  # fmt: skip
            tl.debug_barrier()
        if aligned < rank:
            rest = load_shrunk(
                shrunk_ptr, job_stride, k_splits, num_rows, aligned, rank - aligned, TILE_ROWS, JOB_RANKS
            )
            expand_tile(
                rest, out_ptr + row * row_stride, row < num_rows, remainder_ptr(b_ptr, size, aligned),
                (1, size), rank - aligned, columns, scale, (aligned > 0) | ACCUMULATE, 64, NUM_STAGES, True,
            )  # fmt: skip


@triton.jit(do_not_specialize=["module", "num_modules", "shrink_programs"])
def lora_shrink(
    x_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    jobs_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    in_features: tl.tensor,
    shrink_programs: tl.tensor,
    TILE_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes every num_programs-th shrink item."""
    num_shrinks = tl.load(counts_ptr + NUM_JOBS) * num_modules
    k_splits = count_k_splits(num_shrinks, shrink_programs)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for item in range(tl.program_id(0), num_shrinks * k_splits, tl.num_programs(0)):
        shrink_item(
            item, k_splits, x_ptr, jobs_ptr, shrunk_ptr, pool_ptr, module, num_modules, in_features,
            TILE_ROWS, BLOCK_K, NUM_STAGES,
        )  # fmt: skip


@triton.jit(do_not_specialize=["module", "num_modules", "shrink_programs"])
def lora_expand(
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    sizes: tl.tuple,
    shrink_programs: tl.tensor,
    TILE_ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes every num_programs-th expand item."""
    num_tiles = tl.load(counts_ptr + NUM_TILES)
    k_splits = count_k_splits(tl.load(counts_ptr + NUM_JOBS) * num_modules, shrink_programs)
    span = choose_span(num_tiles, tl.num_programs(0), sizes, BLOCK_N)
    num_items = num_tiles * count_spans(sizes, span)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
        expand_item(
            item, span, k_splits, out_ptr, tiles_ptr, shrunk_ptr, pool_ptr, module, num_modules, sizes,
            TILE_ROWS, BLOCK_N, NUM_STAGES, ACCUMULATE,
        )  # fmt: skip


def shrink_programs(gpu: Gpu, tiling: Tiling) -> int:
    return gpu.num_programs(gpu.config(f"shrink/{tiling.tile_rows}"))


def shrink(gpu: Gpu, work: LoraWork, x: Tensor, linear: Linear) -> None:
    config = gpu.config(f"shrink/{work.tiling.tile_rows}").for_dtype(x.element_size(), "block_k")
    gpu.launch(
        lora_shrink,
        gpu.num_programs(config),
        config,
        x_ptr=x,
        counts_ptr=work.counts,
        jobs_ptr=work.jobs,
        shrunk_ptr=work.shrunk,
        pool_ptr=work.pool,
        module=linear.module,
        num_modules=len(linear.output_sizes),
        in_features=x.shape[1],
        shrink_programs=gpu.num_programs(config),
        TILE_ROWS=work.tiling.tile_rows,
        BLOCK_K=config.block_k,
        NUM_STAGES=config.num_stages,
    )


def expand(
    gpu: Gpu,
    work: LoraWork,
    out: Tensor,
    linear: Linear,
    accumulate: bool = True,
    shrunk: Tensor | None = None,
) -> None:
    """`shrunk` is the result of another kernel than `shrink`, as [jobs, K splits, rows, ranks]."""
    config = gpu.config(f"expand/{work.tiling.tile_rows}").for_dtype(out.element_size(), "block_n")
    gpu.launch(
        lora_expand,
        gpu.num_programs(config),
        config,
        out_ptr=out,
        counts_ptr=work.counts,
        tiles_ptr=work.tiles,
        shrunk_ptr=work.shrunk if shrunk is None else shrunk,
        pool_ptr=work.pool,
        **module_arguments(linear),
        shrink_programs=shrink_programs(gpu, work.tiling) if shrunk is None else shrunk.shape[:2].numel(),
        TILE_ROWS=work.tiling.tile_rows,
        BLOCK_N=config.block_n,
        NUM_STAGES=config.num_stages,
        ACCUMULATE=accumulate,
    )
