"""Grouped matmul for the smallest batches: one GEMV for each unsorted pair, with its LoRA fused.

At batch 1 a layer's time is mostly launch latency. This needs neither the sort nor a kernel for LoRA.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import JOB_RANKS
from lorakeet.kernels.triton.lora_plan import LoraWork
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def gemv_tile(
    row_ptrs: tl.tensor,
    x_ptr: tl.tensor,
    in_features: tl.tensor,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tensor:
    """The dot product of x with the matrix row at each pointer."""
    k = tl.arange(0, BLOCK_K)[None, :]
    acc = tl.zeros((row_ptrs.shape[0], BLOCK_K), tl.float32)
    for start in tl.range(0, in_features, BLOCK_K, num_stages=NUM_STAGES):
        mask = start + k < in_features
        rows = tl.load(row_ptrs[:, None] + start + k, mask, other=0.0)  # [rows, BLOCK_K]
        acc += rows.to(tl.float32) * tl.load(x_ptr + start + k, mask, other=0.0).to(tl.float32)
    return tl.sum(acc, 1)


@triton.jit(do_not_specialize=["module", "num_modules"])
def grouped_gemv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group_ids_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    num_groups: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    size: tl.tensor,
    in_features: tl.tensor,
    pairs_per_input: tl.tensor,
    pairs_per_row: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes BLOCK_N of the `size` outputs of one module, for one pair."""
    num_blocks = tl.cdiv(size, BLOCK_N)
    pair, which = tl.program_id(0) // (num_blocks * num_modules), tl.program_id(0) // num_blocks % num_modules
    column = tl.program_id(0) % num_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    read_column = tl.minimum(column, size - 1)
    x_ptr += pair // pairs_per_input * in_features
    if adapters_ptr is not None:
        adapter = tl.load(adapters_ptr + pair // pairs_per_row)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    group = tl.load(group_ids_ptr + pair)
    if group >= num_groups:
        return
    index = group * num_modules + which
    if adapters_ptr is not None:
        a_ptr, rank, scale = load_entry(pool_ptr, adapter, module + index, ENTRY_A)
        b_ptr = load_entry(pool_ptr, adapter, module + index, ENTRY_B)[0]
    weight_ptrs = weight_ptr + (index.to(tl.int64) * size + read_column) * in_features
    acc = gemv_tile(weight_ptrs, x_ptr, in_features, BLOCK_K, NUM_STAGES)
    if adapters_ptr is not None:
        # Every program of the module repeats the shrink. All but the first find A in L2.
        aligned = aligned_ranks(rank)
        for first in range(0, rank, JOB_RANKS):
            ranks = first + tl.arange(0, JOB_RANKS)
            aligned_ptrs = b_ptr + read_column[:, None] * aligned + ranks[None, :]
            rest_ptrs = (
                remainder_ptr(b_ptr, size, aligned) + (ranks[None, :] - aligned) * size + read_column[:, None]
            )
            b = tl.load(
                tl.where(ranks[None, :] < aligned, aligned_ptrs, rest_ptrs), ranks[None, :] < rank, other=0.0
            )
            a_ptrs = a_ptr + tl.minimum(ranks, rank - 1) * in_features
            shrunk = gemv_tile(a_ptrs, x_ptr, in_features, BLOCK_K, NUM_STAGES)
            acc += tl.sum(b.to(tl.float32) * shrunk[None, :], 1) * scale
    tl.store(out_ptr + (pair * num_modules + which) * size + column, acc, column < size)


def gemv(gpu: Gpu, work: LoraWork | None, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
    (num_groups, out_features, in_features), num_pairs = linear.weight.shape, len(groups.group_ids)
    num_modules, size = len(linear.output_sizes), linear.output_sizes[0]
    config = gpu.config("grouped/1").for_dtype(x.element_size(), "block_k")
    out = x.new_empty(num_pairs, out_features)
    gpu.launch(
        grouped_gemv_kernel,
        num_pairs * num_modules * triton.cdiv(size, config.block_n),
        config,
        x_ptr=x,
        weight_ptr=linear.weight,
        out_ptr=out,
        group_ids_ptr=groups.group_ids,
        adapters_ptr=work.row_adapters if work else None,
        pool_ptr=work.pool if work else None,
        num_groups=num_groups,
        module=linear.module,
        num_modules=num_modules,
        size=size,
        in_features=in_features,
        pairs_per_input=num_pairs // len(x),
        pairs_per_row=groups.per_row,
        BLOCK_N=config.block_n,
        BLOCK_K=min(config.block_k, triton.next_power_of_2(in_features)),
        NUM_STAGES=config.num_stages,
    )
    return out
