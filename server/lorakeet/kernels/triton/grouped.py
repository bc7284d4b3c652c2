"""Grouped matmul over sorted pairs, and its LoRA: each pair has its group's matrix, and its row's adapter."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear
from lorakeet.kernels.quantized import Fp8Weight, QuantizedWeight
from lorakeet.kernels.triton.adapter_table import ENTRY_A, ENTRY_B, aligned_ranks, load_entry, remainder_ptr
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.lora import JOB_RANKS, expand_tile, shrink_tile
from lorakeet.kernels.triton.lora_plan import PREFILL, LoraWork
from lorakeet.kernels.triton.matmul import block_m_for, matmul_tile
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.inputs import Fp8Input, in_stored_order, takes_fp8_input, to_fp8_input
from lorakeet.kernels.triton.quantized.operands import config_kind, fitted, operands
from lorakeet.kernels.triton.quantized.tiles import quantized_matmul_tile

NO_KEY = tl.constexpr(1 << 62)
_MIN_W8A8_ROWS = 64
"""With fewer rows for each expert, the matmul is bound by memory."""


@triton.jit
def grouped_matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bias_weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,
    group_starts_ptr: tl.tensor,
    num_groups: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    pairs_per_input: tl.tensor,
    quantized: tl.tuple,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program computes BLOCK_N outputs of up to BLOCK_M pairs of one group.

    `quantized` takes the place of x and the weight.
    """
    num_blocks = tl.cdiv(out_features, BLOCK_N)
    tile, column = (
        tl.program_id(0) // num_blocks,
        tl.program_id(0) % num_blocks * BLOCK_N + tl.arange(0, BLOCK_N),
    )
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    groups = tl.arange(0, BLOCK_GROUPS)
    starts = tl.load(group_starts_ptr + groups, groups < num_groups, 0)
    num_tiles = tl.cdiv(tl.load(group_starts_ptr + groups + 1, groups < num_groups, 0) - starts, BLOCK_M)
    tile_ends = tl.cumsum(num_tiles, 0)
    group = tl.sum((tile_ends <= tile).to(tl.int32))
    if group >= num_groups:
        return
    first = tl.sum(tl.where(groups == group, starts + (tile - tile_ends + num_tiles) * BLOCK_M, 0))
    index = first + tl.arange(0, BLOCK_M)
    mask = index < tl.load(group_starts_ptr + group + 1)
    pair = tl.load(sorted_pairs_ptr + index, mask, other=0)  # [BLOCK_M]
    if weight_ptr is not None:
        weight_ptrs = (
            weight_ptr
            + (group.to(tl.int64) * out_features + tl.minimum(column, out_features - 1)) * in_features
        )
        x_ptrs = x_ptr + (pair // pairs_per_input).to(tl.int64) * in_features
        acc = matmul_tile(weight_ptrs, x_ptrs, mask, in_features, BLOCK_K, EVEN_K, "")
    else:
        acc = quantized_matmul_tile(
            quantized, group, tl.minimum(column, out_features - 1), out_features, pair // pairs_per_input,
            mask, 0, quantized.num_inputs, BLOCK_K, EVEN_K, "",
        )  # fmt: skip
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + group * out_features + column, column < out_features)[:, None]
        acc += bias if bias_weights_ptr is None else bias * tl.load(bias_weights_ptr + pair)[None, :]
    out_ptrs = out_ptr + pair.to(tl.int64)[None, :] * out_features + column[:, None]
    tl.store(out_ptrs, acc, mask[None, :] & (column[:, None] < out_features))


@triton.jit(do_not_specialize=["module", "num_modules", "programs_per_tile"])
def lora_grouped(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    group_ids_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,
    group_starts_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    num_groups: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    size: tl.tensor,
    in_features: tl.tensor,
    pairs_per_input: tl.tensor,
    pairs_per_row: tl.tensor,
    programs_per_tile: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds LoRA to a grouped matmul whose modules all have `size` outputs.

    The sort is stable, so pairs with the same (group, adapter) key are adjacent. One program takes one module
    of a tile of BLOCK_M sorted pairs, and of the distinct keys in that tile, every `programs_per_tile`-th.
    """
    lane, which = tl.program_id(0) % programs_per_tile, tl.program_id(0) // programs_per_tile % num_modules
    index = tl.program_id(0) // (programs_per_tile * num_modules) * BLOCK_M + tl.arange(0, BLOCK_M)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    in_range = index < tl.load(group_starts_ptr + num_groups)
    pair = tl.load(sorted_pairs_ptr + index, in_range, other=0)  # [BLOCK_M]
    adapters = tl.load(adapters_ptr + pair // pairs_per_row, in_range, other=-1)
    keys = tl.where(adapters >= 0, tl.load(group_ids_ptr + pair).to(tl.int64) << 32 | adapters, NO_KEY)
    x_ptrs = x_ptr + (pair // pairs_per_input).to(tl.int64)[:, None] * in_features
    out_ptrs = out_ptr + (pair.to(tl.int64)[:, None] * num_modules + which) * size
    key, key_index = tl.min(keys), 0
    while key < NO_KEY:
        if key_index % programs_per_tile == lane:
            adapter, entry = key.to(tl.int32), module + (key >> 32).to(tl.int32) * num_modules + which
            a_ptr, rank, scale = load_entry(pool_ptr, adapter, entry, ENTRY_A)
            b_ptr = load_entry(pool_ptr, adapter, entry, ENTRY_B)[0]
            mask, aligned = (keys == key)[:, None], aligned_ranks(rank)
            for first in range(0, aligned, JOB_RANKS):
                shrunk = shrink_tile(
                    x_ptrs, mask, a_ptr + first * in_features, aligned - first, in_features, in_features,
                    JOB_RANKS, BLOCK_K, NUM_STAGES,
                )  # fmt: skip
                expand_tile(
                    shrunk, out_ptrs, mask, b_ptr + first, (aligned, 1), aligned - first, (0, size), scale,
                    True, BLOCK_N, NUM_STAGES, True,
                )  # fmt: skip
                tl.debug_barrier()
            if aligned < rank:
                rest = shrink_tile(
                    x_ptrs, mask, a_ptr + aligned * in_features, rank - aligned, in_features, in_features,
                    JOB_RANKS, BLOCK_K, NUM_STAGES,
                )  # fmt: skip
                expand_tile(
                    rest, out_ptrs, mask, remainder_ptr(b_ptr, size, aligned), (1, size), rank - aligned,
                    (0, size), scale, True, BLOCK_N, NUM_STAGES, True,
                )  # fmt: skip
        keys = tl.where(keys == key, NO_KEY, keys)
        key, key_index = tl.min(keys), key_index + 1


def tile_rows(num_pairs: int, num_groups: int) -> int:
    """One tile should hold a group that gets somewhat more than the mean number of pairs."""
    return min(block_m_for(num_pairs * 5 // (4 * num_groups)), 128)


class Base(NamedTuple):
    """How a grouped kernel multiplies by the base weight."""

    config: LaunchConfig
    arguments: dict[str, Any]
    pairs_per_input: int
    """For the base weight's own copy of x, if it has one."""


def prepare_base(gpu: Gpu, x: Tensor, linear: Linear, groups: Groups, rows: int) -> Base:
    """`rows` is that of the launch config's name."""
    weight, num_pairs = linear.weight, len(groups.group_ids)
    if not isinstance(weight, QuantizedWeight):
        config = gpu.config(f"grouped/{rows}").for_dtype(x.element_size(), "block_k")
        arguments = {"weight_ptr": weight, "quantized": None, "EVEN_K": x.shape[1] % config.block_k == 0}
        return Base(config, arguments, num_pairs // len(x))
    x = in_stored_order(gpu, x, weight, groups.group_ids)
    base_x: Tensor | Fp8Input = x
    kind = config_kind(weight)
    if rows >= _MIN_W8A8_ROWS and isinstance(weight, Fp8Weight) and takes_fp8_input(gpu, weight, x.dtype):
        base_x, kind = to_fp8_input(gpu, x, weight), "w8a8"
    config = fitted(gpu.config(f"grouped_{kind}/{rows}"), weight, x.element_size())
    quantized = {"weight_ptr": None, "quantized": operands(weight, base_x, config)}
    return Base(config, quantized | {"EVEN_K": x.shape[1] % config.block_k == 0}, num_pairs // len(x))


def matmul(gpu: Gpu, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None) -> Tensor:
    (num_groups, out_features, in_features), num_pairs = linear.weight.shape, len(groups.group_ids)
    config, arguments, pairs_per_input = prepare_base(
        gpu, x, linear, groups, tile_rows(num_pairs, num_groups)
    )
    out = x.new_empty(num_pairs, out_features)
    most_tiles = num_pairs // config.block_m + min(num_groups, num_pairs)
    gpu.launch(
        grouped_matmul_kernel,
        most_tiles * triton.cdiv(out_features, config.block_n),
        config,
        x_ptr=x,
        bias_ptr=linear.bias,
        bias_weights_ptr=bias_weights,
        out_ptr=out,
        sorted_pairs_ptr=groups.sorted_pairs,
        group_starts_ptr=groups.group_starts,
        num_groups=num_groups,
        out_features=out_features,
        in_features=in_features,
        pairs_per_input=pairs_per_input,
        BLOCK_GROUPS=triton.next_power_of_2(num_groups),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        **arguments,
    )
    return out


def add_lora(gpu: Gpu, work: LoraWork, x: Tensor, linear: Linear, groups: Groups, out: Tensor) -> None:
    rows = min(work.tiling.tile_rows, PREFILL.tile_rows)
    config = gpu.config(f"grouped_lora/{rows}").for_dtype(x.element_size(), "block_k")
    num_tiles = triton.cdiv(len(out), config.block_m) * len(linear.output_sizes)
    programs_per_tile = min(triton.cdiv(16 * gpu.num_programs(config), num_tiles), config.block_m)
    gpu.launch(
        lora_grouped,
        num_tiles * programs_per_tile,
        config,
        x_ptr=x,
        out_ptr=out,
        group_ids_ptr=groups.group_ids,
        sorted_pairs_ptr=groups.sorted_pairs,
        group_starts_ptr=groups.group_starts,
        adapters_ptr=work.row_adapters,
        pool_ptr=work.pool,
        num_groups=len(linear.weight),
        module=linear.module,
        num_modules=len(linear.output_sizes),
        size=linear.output_sizes[0],
        in_features=x.shape[1],
        pairs_per_input=len(out) // len(x),
        pairs_per_row=groups.per_row,
        programs_per_tile=programs_per_tile,
        BLOCK_M=config.block_m,
        BLOCK_K=config.block_k,
        BLOCK_N=config.block_n,
        NUM_STAGES=config.num_stages,
    )
