"""LoRA for large prefills with ranks above 64, where its matmuls are large enough to want larger tiles.

The kernels of `lora` would read the input again for every 16 ranks, and rewrite the output for every 64.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Linear
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import expand_tile, shrink_tile
from lorakeet.kernels.triton.lora_plan import (
    HIGH_RANK,
    LoraWork,
    count_outputs,
    count_spans,
    load_work,
    locate_span,
    module_arguments,
)

TILE_ROWS, JOB_RANKS = map(tl.constexpr, HIGH_RANK)


@triton.jit(do_not_specialize=["module", "num_modules"])
def lora_shrink_high_rank(
    x_ptr: tl.tensor,
    jobs_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    in_features: tl.tensor,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program computes one job for one module."""
    item = tl.program_id(0)
    first_row, num_rows, adapter, first_rank = load_work(jobs_ptr, item // num_modules)
    a_ptr, rank, _ = load_entry(pool_ptr, adapter, module + item % num_modules, ENTRY_A)
    if first_rank < rank:
        row = tl.arange(0, TILE_ROWS)[:, None]
        acc = shrink_tile(
            x_ptr + (first_row + row).to(tl.int64) * in_features, row < num_rows,
            a_ptr + first_rank * in_features, rank - first_rank, in_features, in_features, JOB_RANKS, BLOCK_K,
            NUM_STAGES,
        )  # fmt: skip
        tl.store(shrunk_ptr + (item * TILE_ROWS + row) * JOB_RANKS + tl.arange(0, JOB_RANKS)[None, :], acc)


@triton.jit(do_not_specialize=["module", "num_modules"])
def lora_expand_high_rank(
    out_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    sizes: tl.tuple,
    span: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program adds LoRA to one span of one tile's outputs, BLOCK_RANK ranks at a time."""
    num_spans = count_spans(sizes, span)
    first_row, num_rows, adapter, first_job = load_work(tiles_ptr, tl.program_id(0) // num_spans)
    which, first_column, size, start = locate_span(tl.program_id(0) % num_spans, sizes, span)
    b_ptr, rank, scale = load_entry(pool_ptr, adapter, module + which, ENTRY_B)
    row, aligned, columns = (
        tl.arange(0, TILE_ROWS)[:, None],
        aligned_ranks(rank),
        (start, tl.minimum(start + span, size)),
    )
    out_ptrs = out_ptr + (first_row + row).to(tl.int64) * count_outputs(sizes) + first_column
    shrunk_ptrs = shrunk_ptr + ((first_job * num_modules + which) * TILE_ROWS + row) * JOB_RANKS
    job_stride = num_modules * TILE_ROWS * JOB_RANKS
    for block in range(tl.cdiv(aligned, BLOCK_RANK)):
        first = block * BLOCK_RANK
        ranks = first + tl.arange(0, BLOCK_RANK)[None, :]
        ptrs = shrunk_ptrs + ranks // JOB_RANKS * job_stride + ranks % JOB_RANKS
        shrunk = tl.load(ptrs, ranks < aligned, other=0.0)  # [TILE_ROWS, BLOCK_RANK]
        expand_tile(
            shrunk, out_ptrs, row < num_rows, b_ptr + first, (aligned, 1), aligned - first, columns, scale,
            True, BLOCK_N, NUM_STAGES, True,
        )  # fmt: skip
        tl.debug_barrier()
    if aligned < rank:
        rest = aligned + tl.arange(0, 16)[None, :]
        shrunk_rest = tl.load(
            shrunk_ptrs + rest // JOB_RANKS * job_stride + rest % JOB_RANKS, rest < rank, other=0.0
        )
        expand_tile(
            shrunk_rest, out_ptrs, row < num_rows, remainder_ptr(b_ptr, size, aligned), (1, size),
            rank - aligned, columns, scale, True, BLOCK_N, 2, True,
        )  # fmt: skip


def shrink(gpu: Gpu, work: LoraWork, x: Tensor, linear: Linear) -> None:
    config = gpu.config("shrink/128").for_dtype(x.element_size(), "block_k")
    gpu.launch(
        lora_shrink_high_rank,
        len(work.jobs) * len(linear.output_sizes),
        config,
        x_ptr=x,
        jobs_ptr=work.jobs,
        shrunk_ptr=work.shrunk,
        pool_ptr=work.pool,
        module=linear.module,
        num_modules=len(linear.output_sizes),
        in_features=x.shape[1],
        BLOCK_K=config.block_k,
        NUM_STAGES=config.num_stages,
    )


def expand(gpu: Gpu, work: LoraWork, out: Tensor, linear: Linear) -> None:
    config = gpu.config("expand/128").for_dtype(out.element_size(), "block_n", "block_k")
    spans_per_tile = max(gpu.num_programs(config) // len(work.tiles), 1)
    span = triton.cdiv(out.shape[-1], spans_per_tile * config.block_n) * config.block_n
    gpu.launch(
        lora_expand_high_rank,
        len(work.tiles) * sum(triton.cdiv(size, span) for size in linear.output_sizes),
        config,
        out_ptr=out,
        tiles_ptr=work.tiles,
        shrunk_ptr=work.shrunk,
        pool_ptr=work.pool,
        **module_arguments(linear),
        span=span,
        BLOCK_N=config.block_n,
        BLOCK_RANK=config.block_k,
        NUM_STAGES=config.num_stages,
    )
