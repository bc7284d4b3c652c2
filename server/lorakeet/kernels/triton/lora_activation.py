"""The middle of an MLP with LoRA, as one kernel: expand for gate and up, the activation, and shrink for down.

In prefill LoRA is bound by memory, and three quarters of its traffic is on these wide tensors. The activation
has to read the one and write the other anyway, so here LoRA adds almost none.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Activation, Linear
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.elementwise import apply_activation
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import (
    JOB_RANKS,
    MAX_K_SPLITS,
    count_k_splits,
    expand_tile,
    load_shrunk,
    shrink_programs,
)
from lorakeet.kernels.triton.lora_plan import MAX_LOW_RANK, NUM_JOBS, LoraWork, load_work
from lorakeet.kernels.triton.partials import k_range


@triton.jit(do_not_specialize=["module", "down_module", "down_k_splits", "shrink_programs"])
def lora_expand_activation(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    down_shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    down_module: tl.tensor,
    down_k_splits: tl.tensor,
    size: tl.tensor,
    shrink_programs: tl.tensor,
    FUNCTION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program takes one span of one tile's outputs, which is also one K split of down's shrink.

    gate_up is [rows, 2 * size], and out is [rows, size].
    """
    tile, split = tl.program_id(0) // down_k_splits, tl.program_id(0) % down_k_splits
    start, length = k_range(split, down_k_splits, size, BLOCK_N)
    end = start + length
    first_row, num_rows, adapter, first_job = load_work(tiles_ptr, tile)
    row = tl.arange(0, TILE_ROWS)[:, None]
    gate_up_ptr += first_row.to(tl.int64) * (2 * size)
    out_ptr += first_row.to(tl.int64) * size
    k_splits = count_k_splits(tl.load(counts_ptr + NUM_JOBS) * 2, shrink_programs)
    module_stride = k_splits * TILE_ROWS * JOB_RANKS
    shrunk_ptr += first_job * 2 * module_stride

    # The ranks that B stores transposed are rare. They are added in place first, unfused.
    for which in range(2):
        b_ptr, rank, scale = load_entry(pool_ptr, adapter, module + which, ENTRY_B)
        aligned = aligned_ranks(rank)
        if aligned < rank:
            rest = load_shrunk(
                shrunk_ptr + which * module_stride, 2 * module_stride, k_splits, num_rows, aligned,
                rank - aligned, TILE_ROWS, JOB_RANKS,
            )  # fmt: skip
            expand_tile(
                rest, gate_up_ptr + row * (2 * size) + which * size, row < num_rows,
                remainder_ptr(b_ptr, size, aligned), (1, size), rank - aligned, (start, end), scale,
                True, BLOCK_N, 2, True,
            )  # fmt: skip
            tl.debug_barrier()

    gate_b_ptr, gate_rank, gate_scale = load_entry(pool_ptr, adapter, module, ENTRY_B)
    up_b_ptr, up_rank, up_scale = load_entry(pool_ptr, adapter, module + 1, ENTRY_B)
    gate_rank, up_rank = aligned_ranks(gate_rank), aligned_ranks(up_rank)
    gate_shrunk = load_shrunk(  # [TILE_ROWS, BLOCK_RANK]
        shrunk_ptr, 2 * module_stride, k_splits, num_rows, 0, gate_rank, TILE_ROWS, BLOCK_RANK
    ).to(out_ptr.dtype.element_ty)
    up_shrunk = load_shrunk(
        shrunk_ptr + module_stride, 2 * module_stride, k_splits, num_rows, 0, up_rank, TILE_ROWS, BLOCK_RANK
    ).to(out_ptr.dtype.element_ty)
    down_a_ptr, down_rank, _ = load_entry(pool_ptr, adapter, down_module, ENTRY_A)
    down_shrunk = tl.zeros((TILE_ROWS, BLOCK_RANK), tl.float32)
    k = tl.arange(0, BLOCK_RANK)[:, None]
    for block in tl.range(tl.cdiv(end - start, BLOCK_N), num_stages=NUM_STAGES):
        column = start + block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        mask = (row < num_rows) & (column < end)
        gate_b = tl.load(gate_b_ptr + column * gate_rank + k, (k < gate_rank) & (column < end), other=0.0)
        up_b = tl.load(up_b_ptr + column * up_rank + k, (k < up_rank) & (column < end), other=0.0)
        gate = tl.load(gate_up_ptr + row * (2 * size) + column, mask, other=0.0)  # [TILE_ROWS, BLOCK_N]
        up = tl.load(gate_up_ptr + row * (2 * size) + size + column, mask, other=0.0)
        gate = tl.dot(gate_shrunk, gate_b, input_precision="ieee") * gate_scale + gate
        up = tl.dot(up_shrunk, up_b, input_precision="ieee") * up_scale + up
        hidden = (apply_activation(gate, FUNCTION) * up).to(out_ptr.dtype.element_ty)
        tl.store(out_ptr + row * size + column, hidden, mask)
        down_a = tl.load(down_a_ptr + k * size + column, (k < down_rank) & (column < end), other=0.0)
        down_shrunk = tl.dot(hidden, tl.trans(down_a), down_shrunk, input_precision="ieee")
    ranks = tl.arange(0, BLOCK_RANK)[None, :]
    item = (first_job + ranks // JOB_RANKS) * down_k_splits + split
    offsets = (item * TILE_ROWS + row) * JOB_RANKS + ranks % JOB_RANKS
    tl.store(
        down_shrunk_ptr + offsets,
        down_shrunk,
        (row < num_rows) & (ranks // JOB_RANKS * JOB_RANKS < down_rank),
    )


def expand_activate_shrink(
    gpu: Gpu,
    work: LoraWork,
    gate_up: Tensor,
    *,
    gate_up_proj: Linear,
    down_proj: Linear,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """Returns the activation, and down's shrink as [jobs, K splits, rows, ranks].

    Ranks are at most MAX_LOW_RANK.
    """
    block_rank = JOB_RANKS.value if work.max_rank <= JOB_RANKS.value else MAX_LOW_RANK
    config = gpu.config(f"expand_activation/{block_rank}").for_dtype(gate_up.element_size(), "block_n")
    out = gate_up.new_empty(len(gate_up), size := gate_up_proj.output_sizes[0])
    k_splits = min(
        triton.cdiv(size, config.block_n),
        triton.cdiv(gpu.num_programs(config), len(work.tiles)),
        MAX_K_SPLITS.value,
    )
    down_shrunk = work.shrunk.new_empty(len(work.jobs), k_splits, *work.tiling)
    gpu.launch(
        lora_expand_activation,
        len(work.tiles) * k_splits,
        config,
        gate_up_ptr=gate_up,
        out_ptr=out,
        counts_ptr=work.counts,
        tiles_ptr=work.tiles,
        shrunk_ptr=work.shrunk,
        down_shrunk_ptr=down_shrunk,
        pool_ptr=work.pool,
        module=gate_up_proj.module,
        down_module=down_proj.module,
        down_k_splits=k_splits,
        size=size,
        shrink_programs=shrink_programs(gpu, work.tiling),
        FUNCTION=activation.function,
        TILE_ROWS=work.tiling.tile_rows,
        BLOCK_RANK=block_rank,
        BLOCK_N=config.block_n,
        NUM_STAGES=config.num_stages,
    )
    return out, down_shrunk
