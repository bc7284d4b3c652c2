"""The base matmul for decode batches, where the time is that of reading the weights.

It gains over cuBLAS in two ways. It starts to read weights while the previous kernel still runs, and LoRA is
fused into the same launch, as extra programs.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import GraphKey, Linear, Partials
from lorakeet.kernels.quantized import Fp8Weight, MixedWeight, QuantizedWeight
from lorakeet.kernels.triton.adapter_table import ENTRY_B, aligned_ranks, load_entry
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.lora import (
    JOB_RANKS,
    choose_span,
    count_k_splits,
    expand_item,
    locate_shrink,
    shrink_item,
)
from lorakeet.kernels.triton.lora_plan import (
    NUM_JOBS,
    NUM_TILES,
    LoraWork,
    count_spans,
    load_work,
    locate_span,
    module_arguments,
)
from lorakeet.kernels.triton.partials import k_range
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2
from lorakeet.kernels.triton.quantized.inputs import Fp8Input, input_for, takes_fp8_input
from lorakeet.kernels.triton.quantized.matmul import matmul_quantized_kernel, quantized_matmul_program
from lorakeet.kernels.triton.quantized.operands import config_kind, fitted, operands, stored_inputs

PREFETCH_K = tl.constexpr(256)
"""The elements of each weight row that are prefetched before the previous kernel has ended."""
MAX_SPLIT_K = 8


@triton.jit
def matmul_tile(
    weight_ptrs: tl.tensor,
    x_ptrs: tl.tensor,
    row_mask: tl.tensor,
    k_length: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """[weight rows, rows of x]: the transposed result. The weights are the dot's left operand, because the
    tensor cores need 64 rows on that side and only 16 on the other."""
    k = tl.arange(0, BLOCK_K)
    weight_ptrs, x_ptrs = weight_ptrs[:, None] + k[None, :], x_ptrs[None, :] + k[:, None]
    acc = tl.zeros((weight_ptrs.shape[0], x_ptrs.shape[1]), tl.float32)
    for block in range(tl.cdiv(k_length, BLOCK_K)):
        start = block * BLOCK_K
        if EVEN_K:
            weight = tl.load(weight_ptrs + start, eviction_policy=EVICTION)  # [BLOCK_N, BLOCK_K]
            x = tl.load(x_ptrs + start, row_mask[None, :], other=0.0)  # [BLOCK_K, BLOCK_M]
        else:
            k_mask = k < k_length - start
            weight = tl.load(weight_ptrs + start, k_mask[None, :], other=0.0)
            x = tl.load(x_ptrs + start, row_mask[None, :] & k_mask[:, None], other=0.0)
        acc = tl.dot(weight, x, acc, input_precision="ieee")
    return acc


@triton.jit
def matmul_program(
    program: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    split_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes BLOCK_N outputs of every row, over one K split. out is [split_k, rows, out_features]."""
    split = program % split_k
    column, row = program // split_k * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    k_start, k_length = k_range(split, split_k, in_features, BLOCK_K)
    weight_ptrs = weight_ptr + tl.minimum(column, out_features - 1).to(tl.int64) * in_features + k_start
    if PDL and EVEN_K:
        prefetch_l2(weight_ptrs, tl.minimum(PREFETCH_K, k_length))
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    x_ptrs = x_ptr + row * in_features + k_start
    acc = matmul_tile(weight_ptrs, x_ptrs, row < num_rows, k_length, BLOCK_K, EVEN_K, "evict_first")
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + column, (column < out_features) & (split == 0), other=0.0)[:, None]
    out_ptrs = out_ptr + (split * num_rows + row[None, :]) * out_features + column[:, None]
    tl.store(out_ptrs, acc, (row[None, :] < num_rows) & (column[:, None] < out_features))


@triton.jit(do_not_specialize=["num_rows", "split_k"])
def matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    split_k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program is a `matmul_program`. x is [rows, in_features], weight [out_features, in_features]."""
    matmul_program(
        tl.program_id(0), x_ptr, weight_ptr, bias_ptr, out_ptr, num_rows, out_features, in_features, split_k,
        BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, PDL,
    )  # fmt: skip


@triton.jit
def prefetch_b(
    item: tl.tensor,
    span: tl.tensor,
    tiles_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    sizes: tl.tuple,
) -> tl.tensor:
    """Brings an expand item's part of B into L2, and returns its rank."""
    num_spans = count_spans(sizes, span)
    adapter = load_work(tiles_ptr, item // num_spans)[2]
    which, _, size, start = locate_span(item % num_spans, sizes, span)
    b_ptr, rank, _ = load_entry(pool_ptr, adapter, module + which, ENTRY_B)
    aligned, first = aligned_ranks(rank), start + tl.arange(0, 128) * tl.cdiv(span, 128)
    num_columns = tl.minimum(tl.cdiv(span, 128), tl.minimum(start + span, size) - first)
    prefetch_l2(b_ptr + first * aligned, num_columns * aligned)
    return rank


@triton.jit(do_not_specialize=["num_rows", "split_k", "module", "num_modules", "lora_programs"])
def matmul_fused_lora_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    split_k: tl.tensor,
    counts_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    jobs_ptr: tl.tensor,
    shrunk_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    barriers_ptr: tl.tensor,
    module: tl.tensor,
    num_modules: tl.tensor,
    sizes: tl.tuple,
    lora_programs: tl.tensor,
    quantized: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    SHRINK_BLOCK_K: tl.constexpr,
    EXPAND_BLOCK_N: tl.constexpr,
    LORA_STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first `lora_programs` programs shrink, wait at a barrier, and expand into `out`'s last partial.
    The others are `matmul_program`s; or with `quantized` in place of the weight, `quantized_matmul_program`s.

    The barrier cannot deadlock: there is at most one LoRA program for each SM, they are scheduled first, and
    no other program waits for anything.
    """
    program = tl.program_id(0)
    if program >= lora_programs:
        if weight_ptr is not None:
            matmul_program(
                program - lora_programs, x_ptr, weight_ptr, bias_ptr, out_ptr, num_rows, out_features,
                in_features, split_k, BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, PDL,
            )  # fmt: skip
        else:
            quantized_matmul_program(
                program - lora_programs, quantized, bias_ptr, out_ptr, 0, num_rows, out_features,
                out_features, split_k, BLOCK_M, BLOCK_N, BLOCK_K, EVEN_K, PDL,
            )  # fmt: skip
    else:
        num_tiles, num_jobs = tl.load(counts_ptr + NUM_TILES), tl.load(counts_ptr + NUM_JOBS)
        k_splits = count_k_splits(num_jobs * num_modules, lora_programs)
        span = choose_span(num_tiles, lora_programs, sizes, EXPAND_BLOCK_N)
        num_shrinks, num_expands = num_jobs * num_modules * k_splits, num_tiles * count_spans(sizes, span)
        must_wait = program < num_expands
        if PREFETCH and PDL and EVEN_K:
            # With little LoRA work, its time is a chain of dependent loads, which should all hit L2.
            if program < num_shrinks:
                _, _, a_ptr, num_ranks, _, k_length = locate_shrink(
                    program, k_splits, jobs_ptr, pool_ptr, module, num_modules, in_features, SHRINK_BLOCK_K
                )
                rank = tl.arange(0, JOB_RANKS)
                prefetch_l2(a_ptr + rank * in_features, tl.where(rank < num_ranks, k_length, 0))
            if program < num_expands:
                # A program whose one item has no LoRA only writes zeros.
                has_lora = prefetch_b(program, span, tiles_ptr, pool_ptr, module, sizes) > 0
                must_wait = has_lora | (num_expands > lora_programs)
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)
        if program < num_shrinks:
            for item in range(program, num_shrinks, lora_programs):
                shrink_item(
                    item, k_splits, x_ptr, jobs_ptr, shrunk_ptr, pool_ptr, module, num_modules, in_features,
                    TILE_ROWS, SHRINK_BLOCK_K, LORA_STAGES,
                )  # fmt: skip
            tl.debug_barrier()
            tl.atomic_add(barriers_ptr + module, 1, sem="release")
        if must_wait:
            num_arrivals = tl.minimum(num_shrinks, lora_programs)
            while tl.atomic_add(barriers_ptr + module, 0, sem="acquire") < num_arrivals:
                pass
        if program < num_expands:
            partial_ptr = out_ptr + split_k * num_rows * out_features
            for item in range(program, num_expands, lora_programs):
                expand_item(
                    item, span, k_splits, partial_ptr, tiles_ptr, shrunk_ptr, pool_ptr, module, num_modules,
                    sizes, TILE_ROWS, EXPAND_BLOCK_N, LORA_STAGES, False,
                )  # fmt: skip


def block_m_for(num_rows: int) -> int:
    return int(triton.next_power_of_2(max(num_rows, 16)))


def config_name(gpu: Gpu, graph: GraphKey, linear: Linear, kind: str = "") -> str:
    """A wide matrix fills the GPU with no split-K.

    A deep one has at least twice as many inputs as outputs.
    """
    out_features, in_features = linear.weight.shape
    matrix = (
        "wide"
        if out_features >= 112 * gpu.num_sms
        else "deep"
        if in_features >= 2 * out_features
        else "plain"
    )
    return f"matmul{kind and '_'}{kind}/{block_m_for(graph.batch_size)}/{matrix}/{graph.lora_load}"


class Choice(NamedTuple):
    config: LaunchConfig
    is_w8a8: bool = False


def choose(gpu: Gpu, graph: GraphKey, linear: Linear, dtype: torch.dtype) -> Choice | None:
    """None if the GPU's table leaves this matmul to `base_matmul`."""
    weight = linear.weight
    if isinstance(weight, MixedWeight):
        return None
    kind = "" if isinstance(weight, Tensor) else config_kind(weight)
    config = gpu.configs.get(config_name(gpu, graph, linear, kind))
    if isinstance(weight, Fp8Weight) and takes_fp8_input(gpu, weight, dtype):
        kind = "w8a8_blocks" if len(weight.scales) > 1 else "w8a8"
        if w8a8 := gpu.configs.get(config_name(gpu, graph, linear, kind)):
            return Choice(w8a8, is_w8a8=True)
    return Choice(config) if config else None


def choose_split_k(gpu: Gpu, config: LaunchConfig, shape: tuple[int, ...], num_row_tiles: int = 1) -> int:
    out_features, in_features = shape
    num_blocks: int = triton.cdiv(out_features, config.block_n) * num_row_tiles
    most = min(gpu.num_programs(config) // num_blocks, in_features // (2 * config.block_k), MAX_SPLIT_K)
    return 1 << (max(most, 1).bit_length() - 1)


def launch_quantized(
    gpu: Gpu,
    config: LaunchConfig,
    block_m: int,
    x: Tensor | Fp8Input,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Partials,
) -> None:
    """With no LoRA. `out` has a partial for each K split, and may be a range of a wider tensor's columns."""
    split_k, num_rows, out_features = out.shape
    gpu.launch(
        matmul_quantized_kernel,
        triton.cdiv(num_rows, block_m) * triton.cdiv(out_features, config.block_n) * split_k,
        config,
        w=operands(weight, x, config),
        bias_ptr=bias,
        out_ptr=out,
        num_rows=num_rows,
        out_features=out_features,
        out_stride=out.stride(1),
        split_k=split_k,
        BLOCK_M=block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        EVEN_K=stored_inputs(weight) % config.block_k == 0,
    )


def matmul(
    gpu: Gpu,
    choice: Choice,
    graph: GraphKey,
    x: Tensor,
    linear: Linear,
    work: LoraWork | None,
    fp8_x: Fp8Input | None = None,
) -> Partials:
    """`fp8_x` is x in FP8, if an earlier kernel has made that."""
    (num_rows, in_features), out_features = x.shape, len(linear.weight)
    weight, config = linear.weight, choice.config
    if isinstance(weight, QuantizedWeight):
        config = fitted(config, weight, x.element_size())
    num_blocks, split_k = triton.cdiv(out_features, config.block_n), choose_split_k(gpu, config, weight.shape)
    out = x.new_empty(split_k + bool(work), num_rows, out_features)
    arguments: dict[str, Any] = {
        "x_ptr": x,
        "weight_ptr": weight,
        "bias_ptr": linear.bias,
        "out_ptr": out,
        "num_rows": num_rows,
        "out_features": out_features,
        "in_features": in_features,
        "split_k": split_k,
        "BLOCK_M": block_m_for(num_rows),
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "EVEN_K": in_features % config.block_k == 0,
    }
    quantized = None
    if isinstance(weight, QuantizedWeight):
        base_x = input_for(gpu, x, weight, choice.is_w8a8, fp8_x)
        if num_rows <= config.block_m < arguments["BLOCK_M"]:
            arguments["BLOCK_M"] = config.block_m
        if work is None:
            launch_quantized(gpu, config, arguments["BLOCK_M"], base_x, weight, linear.bias, out)
            return out
        quantized, arguments["weight_ptr"] = operands(weight, base_x, config), None
        arguments["EVEN_K"] &= quantized.num_inputs % config.block_k == 0
    elif work is None:
        gpu.launch(matmul_kernel, num_blocks * split_k, config, **arguments)
        return out
    kind = f"_{config_kind(weight)}" if isinstance(weight, QuantizedWeight) else ""
    lora_config = gpu.config(f"fused_lora{kind}/{graph.lora_load}")
    lora_programs = min(gpu.num_programs(lora_config), gpu.num_sms)
    gpu.launch(
        matmul_fused_lora_kernel,
        lora_programs + num_blocks * split_k,
        config,
        **arguments,
        counts_ptr=work.counts,
        tiles_ptr=work.tiles,
        jobs_ptr=work.jobs,
        shrunk_ptr=work.shrunk,
        pool_ptr=work.pool,
        barriers_ptr=work.barriers,
        **module_arguments(linear),
        lora_programs=lora_programs,
        quantized=quantized,
        TILE_ROWS=work.tiling.tile_rows,
        SHRINK_BLOCK_K=lora_config.block_k,
        EXPAND_BLOCK_N=lora_config.block_n,
        LORA_STAGES=lora_config.num_stages,
        PREFETCH=graph.lora_load == "few",
    )
    return out
