"""Grouped matmul for the smallest batches: one GEMV for each unsorted pair, with its LoRA fused.

At batch 1 a layer's time is mostly launch latency. This needs neither the sort nor a kernel for LoRA.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear, Partials
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.grouped import prepare_base
from lorakeet.kernels.triton.lora import JOB_RANKS, shrink_tile
from lorakeet.kernels.triton.lora_plan import LoraWork
from lorakeet.kernels.triton.matmul import choose_split_k, matmul_tile
from lorakeet.kernels.triton.partials import k_range
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.tiles import quantized_matmul_tile


@triton.jit(do_not_specialize=["module", "num_modules", "num_pairs", "split_k"])
def grouped_gemv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bias_weights_ptr: tl.tensor,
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
    quantized: tl.tuple,
    pairs_per_quantized_input: tl.tensor,
    num_pairs: tl.tensor,
    split_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SHRINK_BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes BLOCK_N of the `size` outputs of one module, for one pair.

    `quantized` takes the place of the weight. Its K may be split, and the first split adds the bias and LoRA.
    """
    num_blocks = tl.cdiv(size, BLOCK_N)
    per_split = num_pairs * num_modules * num_blocks
    split, program = tl.program_id(0) // per_split, tl.program_id(0) % per_split
    pair, which = program // (num_blocks * num_modules), program // num_blocks % num_modules
    column = program % num_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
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
    if weight_ptr is not None:
        weight_ptrs = weight_ptr + (index.to(tl.int64) * size + read_column) * in_features
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + index * size + read_column, split == 0, other=0.0).to(tl.float32)
        if bias_weights_ptr is not None:
            bias *= tl.load(bias_weights_ptr + pair)
    # Tensor cores stream the weights faster than FMAs do, even though all their rows but one are padding.
    row = tl.arange(0, BLOCK_M)
    if weight_ptr is not None:
        tile = matmul_tile(weight_ptrs, x_ptr + 0 * row, row == 0, in_features, BLOCK_K, EVEN_K, "")
    else:
        k_start, k_length = k_range(split, split_k, quantized.num_inputs, BLOCK_K)
        tile = quantized_matmul_tile(
            quantized, group, which * size + read_column, num_modules * size,
            pair // pairs_per_quantized_input + 0 * row, row == 0, k_start, k_length, BLOCK_K, EVEN_K, "",
        )  # fmt: skip
    acc = tl.sum(tile, 1)
    if bias_ptr is not None:
        acc += bias
    if adapters_ptr is not None:
        # Every program of the module repeats the shrink. All but the first find A in L2.
        aligned, x_row = aligned_ranks(rank), tl.arange(0, 16)[:, None]
        for first in range(0, tl.where(split == 0, rank, 0), JOB_RANKS):
            ranks = first + tl.arange(0, JOB_RANKS)[None, :]
            aligned_ptrs = b_ptr + read_column[:, None] * aligned + ranks
            rest_ptrs = remainder_ptr(b_ptr, size, aligned) + (ranks - aligned) * size + read_column[:, None]
            b = tl.load(
                tl.where(ranks < aligned, aligned_ptrs, rest_ptrs), ranks < rank, other=0.0
            )  # [BLOCK_N, ranks]
            shrunk = shrink_tile(
                x_ptr + 0 * x_row, x_row == 0, a_ptr + first * in_features, rank - first,
                in_features, in_features, JOB_RANKS, SHRINK_BLOCK_K, 3,
            )  # fmt: skip
            acc += tl.sum(b.to(tl.float32) * tl.sum(shrunk, 0)[None, :], 1) * scale
    out_ptr += split * num_pairs * num_modules * size
    tl.store(out_ptr + (pair * num_modules + which) * size + column, acc, column < size)


def gemv(
    gpu: Gpu, work: LoraWork | None, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None
) -> Partials:
    (num_groups, out_features, in_features), num_pairs = linear.weight.shape, len(groups.group_ids)
    num_modules, size = len(linear.output_sizes), linear.output_sizes[0]
    config, arguments, pairs_per_input = prepare_base(gpu, x, linear, groups, 1)
    # Unpacking makes each program slow, and one row's few programs would leave most of the GPU waiting.
    may_split = arguments["quantized"] and num_pairs == groups.per_row
    split_k = choose_split_k(gpu, config, (num_pairs * out_features, in_features)) if may_split else 1
    out = x.new_empty(split_k, num_pairs, out_features)
    gpu.launch(
        grouped_gemv_kernel,
        split_k * num_pairs * num_modules * triton.cdiv(size, config.block_n),
        config,
        x_ptr=x,
        bias_ptr=linear.bias,
        bias_weights_ptr=bias_weights,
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
        num_pairs=num_pairs,
        split_k=split_k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        SHRINK_BLOCK_K=min(4 * config.block_k, 512),
        pairs_per_quantized_input=pairs_per_input if arguments["quantized"] else None,
        **arguments,
    )
    return out
