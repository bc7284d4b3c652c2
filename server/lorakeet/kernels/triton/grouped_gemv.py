"""Grouped matmul for the smallest batches: one GEMV for each unsorted pair, with its LoRA fused.

At batch 1 a layer's time is mostly launch latency. This needs neither the sort nor a kernel for LoRA.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.grouped import prepare_base
from lorakeet.kernels.triton.lora import JOB_RANKS, shrink_tile
from lorakeet.kernels.triton.lora_plan import LoraWork
from lorakeet.kernels.triton.matmul import matmul_tile
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.tiles import quantized_matmul_tile


@triton.jit(do_not_specialize=["module", "num_modules"])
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
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    SHRINK_BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes BLOCK_N of the `size` outputs of one module, for one pair.

    `quantized` takes the place of the weight.
    """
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
    if weight_ptr is not None:
        weight_ptrs = weight_ptr + (index.to(tl.int64) * size + read_column) * in_features
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + index * size + read_column).to(tl.float32)
        if bias_weights_ptr is not None:
            bias *= tl.load(bias_weights_ptr + pair)
    # Tensor cores stream the weights faster than FMAs do, even though 15 of their 16 rows are padding.
    row = tl.arange(0, 16)
    if weight_ptr is not None:
        tile = matmul_tile(weight_ptrs, x_ptr + 0 * row, row == 0, in_features, BLOCK_K, EVEN_K, "")
    else:
        tile = quantized_matmul_tile(
            quantized, group, which * size + read_column, num_modules * size,
            pair // pairs_per_quantized_input + 0 * row, row == 0,
            0, quantized.num_inputs, BLOCK_K, EVEN_K, "",
        )  # fmt: skip
    acc = tl.sum(tile, 1)
    if bias_ptr is not None:
        acc += bias
    if adapters_ptr is not None:
        # Every program of the module repeats the shrink. All but the first find A in L2.
        aligned = aligned_ranks(rank)
        for first in range(0, rank, JOB_RANKS):
            ranks = first + tl.arange(0, JOB_RANKS)[None, :]
            aligned_ptrs = b_ptr + read_column[:, None] * aligned + ranks
            rest_ptrs = remainder_ptr(b_ptr, size, aligned) + (ranks - aligned) * size + read_column[:, None]
            b = tl.load(
                tl.where(ranks < aligned, aligned_ptrs, rest_ptrs), ranks < rank, other=0.0
            )  # [BLOCK_N, ranks]
            shrunk = shrink_tile(
                x_ptr + 0 * row[:, None], row[:, None] == 0, a_ptr + first * in_features, rank - first,
                in_features, in_features, JOB_RANKS, SHRINK_BLOCK_K, 3,
            )  # fmt: skip
            acc += tl.sum(b.to(tl.float32) * tl.sum(shrunk, 0)[None, :], 1) * scale
    tl.store(out_ptr + (pair * num_modules + which) * size + column, acc, column < size)


def gemv(
    gpu: Gpu, work: LoraWork | None, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None
) -> Tensor:
    (num_groups, out_features, in_features), num_pairs = linear.weight.shape, len(groups.group_ids)
    num_modules, size = len(linear.output_sizes), linear.output_sizes[0]
    config, arguments, pairs_per_input = prepare_base(gpu, x, linear, groups, 1)
    out = x.new_empty(num_pairs, out_features)
    gpu.launch(
        grouped_gemv_kernel,
        num_pairs * num_modules * triton.cdiv(size, config.block_n),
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
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        SHRINK_BLOCK_K=min(4 * config.block_k, 512),
        pairs_per_quantized_input=pairs_per_input if arguments["quantized"] else None,
        **arguments,
    )
    return out
