"""LoRA for large prefills with ranks above 64, where it is compute-bound: two plain tiled matmuls.

The kernels of `lora` would read the input again for every 16 ranks, and rewrite the output for every 64.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Linear
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import shrink_tile
from lorakeet.kernels.triton.lora_plan import (
    HIGH_RANK,
    LoraWork,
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
    size_0: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program adds LoRA to BLOCK_N outputs of one tile, looping over the ranks."""
    sizes = (size_0, size_1, size_2)
    num_spans = count_spans(sizes, BLOCK_N)
    first_row, num_rows, adapter, first_job = load_work(tiles_ptr, tl.program_id(0) // num_spans)
    which, first_column, size, start = locate_span(tl.program_id(0) % num_spans, sizes, BLOCK_N)
    b_ptr, rank, scale = load_entry(pool_ptr, adapter, module + which, ENTRY_B)
    if rank == 0:
        return
    row, column, aligned = (
        tl.arange(0, TILE_ROWS)[:, None],
        start + tl.arange(0, BLOCK_N)[None, :],
        aligned_ranks(rank),
    )
    out_ptrs = out_ptr + (first_row + row).to(tl.int64) * (size_0 + size_1 + size_2) + first_column + column
    out_mask = (row < num_rows) & (column < size)
    base = tl.load(out_ptrs, out_mask)  # [TILE_ROWS, BLOCK_N]
    shrunk_ptrs = shrunk_ptr + ((first_job * num_modules + which) * TILE_ROWS + row) * JOB_RANKS
    job_stride, k = num_modules * TILE_ROWS * JOB_RANKS, tl.arange(0, BLOCK_K)
    acc = tl.zeros((TILE_ROWS, BLOCK_N), tl.float32)
    for block in range(tl.cdiv(aligned, BLOCK_K)):
        first = block * BLOCK_K
        shrunk = tl.load(shrunk_ptrs + first // JOB_RANKS * job_stride + first % JOB_RANKS + k[None, :])
        b_mask = (first + k[:, None] < aligned) & (column < size)
        b = tl.load(b_ptr + column * aligned + first + k[:, None], b_mask, other=0.0)  # [BLOCK_K, BLOCK_N]
        acc = tl.dot(shrunk, b, acc, input_precision="ieee")
    if aligned < rank:
        rest = tl.arange(0, 16)
        rest_ptrs = shrunk_ptrs + aligned // JOB_RANKS * job_stride + aligned % JOB_RANKS + rest[None, :]
        shrunk_rest = tl.load(rest_ptrs, rest[None, :] < rank - aligned, other=0.0)
        b_ptrs = remainder_ptr(b_ptr, size, aligned) + rest[:, None] * size + column
        b_rest = tl.load(b_ptrs, (rest[:, None] < rank - aligned) & (column < size), other=0.0)
        acc = tl.dot(shrunk_rest, b_rest, acc, input_precision="ieee")
    tl.store(out_ptrs, base + (acc * scale).to(base.dtype), out_mask)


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
    gpu.launch(
        lora_expand_high_rank,
        len(work.tiles) * sum(triton.cdiv(size, config.block_n) for size in linear.output_sizes),
        config,
        out_ptr=out,
        tiles_ptr=work.tiles,
        shrunk_ptr=work.shrunk,
        pool_ptr=work.pool,
        **module_arguments(linear),
        BLOCK_N=config.block_n,
        BLOCK_K=min(config.block_k, HIGH_RANK.job_ranks),
    )
