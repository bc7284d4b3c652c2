"""The base product for a few rows, where the time is that of reading the weights.

Beside the library's, it has two gains: it starts to read weights while the kernel before it still runs, and
LoRA rides in the same launch, as further programs.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import GraphKey, Linear, Partials
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.lora import LoraWork, count_splits, divide_outputs, expand_item, shrink_item
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait, prefetch

AHEAD = tl.constexpr(256)
"""The inputs of each weight row that are fetched before the kernel ahead has ended."""
MAX_TERMS = 8


@triton.jit
def multiply_span(
    lines: tl.tensor,
    xs: tl.tensor,
    present: tl.tensor,
    length: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """[weight rows at `lines`, rows at `xs`]. Weights are the dot's left side, which must be the taller."""
    depth = tl.arange(0, DEPTH)
    weights, xs = lines[:, None] + depth[None, :], xs[None, :] + depth[:, None]
    total = tl.zeros((weights.shape[0], xs.shape[1]), tl.float32)
    for block in range(tl.cdiv(length, DEPTH)):
        start = block * DEPTH
        if EVEN:
            left = tl.load(weights + start, eviction_policy=EVICTION)
            right = tl.load(xs + start, present[None, :], other=0.0)
        else:
            inside = depth < length - start
            left = tl.load(weights + start, inside[None, :], other=0.0)
            right = tl.load(xs + start, present[None, :] & inside[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def multiply_block(
    program: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """COLUMNS outputs of every row, over one split of the inputs."""
    split = program % splits
    column = program // splits * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.arange(0, ROWS)
    span = tl.cdiv(inputs, splits * DEPTH) * DEPTH
    begin = split * span
    length = tl.minimum(span, inputs - begin)
    lines = weight + tl.minimum(column, outputs - 1).to(tl.int64) * inputs + begin
    if PDL and EVEN:
        prefetch(lines, tl.minimum(AHEAD, length) * (weight.dtype.element_ty.primitive_bitwidth // 8))
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    total = multiply_span(lines, x + row * inputs + begin, row < rows, length, DEPTH, EVEN, "evict_first")
    if bias is not None:
        total += tl.load(bias + column, (column < outputs) & (split == 0), other=0.0)[:, None]
    targets = out + (split * rows + row[None, :]) * outputs + column[:, None]
    tl.store(targets, total, (row[None, :] < rows) & (column[:, None] < outputs))


@triton.jit(do_not_specialize=["rows", "splits"])
def matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """x is [rows, inputs], weight is [outputs, inputs], out is [splits, rows, outputs]."""
    multiply_block(
        tl.program_id(0), x, weight, bias, out, rows, outputs, inputs, splits,
        ROWS, COLUMNS, DEPTH, EVEN, PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "splits", "module", "modules", "workers"])
def matmul_fused_lora_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    splits: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    work: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    modules: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    jobs: tl.tensor,
    arrivals: tl.tensor,
    workers: tl.tensor,
    TILE: tl.constexpr,
    SHRINK_DEPTH: tl.constexpr,
    EXPAND_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first `workers` programs shrink, wait for one another, and expand into one more term of `out`.

    They can all be resident at once, since there are no more of them than fit on the card, and no other
    program waits for anything.
    """
    program = tl.program_id(0)
    if program >= workers:
        multiply_block(
            program - workers, x, weight, bias, out, rows, outputs, inputs, splits,
            ROWS, COLUMNS, DEPTH, EVEN, PDL,
        )  # fmt: skip
    else:
        widths = (first_width, second_width, third_width)
        tile_count, job_count = tl.load(work), tl.load(work + 1)
        pieces = count_splits(job_count * modules, workers)
        division = divide_outputs(tile_count, workers, widths, EXPAND_COLUMNS)
        shrinks, expands = job_count * modules * pieces, tile_count * division[1]
        pdl_wait(PDL)
        pdl_launch_dependents(PDL)
        if program < shrinks:
            for item in range(program, shrinks, workers):
                shrink_item(
                    item, pieces, x, jobs, low, pool, module, modules, inputs, TILE, SHRINK_DEPTH, STAGES
                )
            tl.debug_barrier()
            tl.atomic_add(arrivals + module, 1, sem="release")
        if program < expands:
            while tl.atomic_add(arrivals + module, 0, sem="acquire") < tl.minimum(shrinks, workers):
                pass
            term = out + splits * rows * outputs
            for item in range(program, expands, workers):
                expand_item(
                    item, division, pieces, term, tiles, low, pool, module, modules, widths,
                    TILE, EXPAND_COLUMNS, STAGES, False,
                )  # fmt: skip


def row_class(rows: int) -> int:
    return int(triton.next_power_of_2(max(rows, 16)))


def shape_name(gpu: Gpu, graph: GraphKey, linear: Linear) -> str:
    outputs, inputs = linear.weight.shape
    matrix = "wide" if outputs >= 112 * gpu.num_sms else "deep" if inputs >= 2 * outputs else "plain"
    return f"product/{row_class(graph.rows)}/{matrix}/{graph.load}"


def multiply(
    gpu: Gpu, shape: LaunchConfig, graph: GraphKey, x: Tensor, linear: Linear, lora: LoraWork | None
) -> Partials:
    (rows, inputs), outputs = x.shape, len(linear.weight)
    blocks = triton.cdiv(outputs, shape.columns)
    wanted = min(gpu.programs(shape) // blocks, inputs // (2 * shape.depth), MAX_TERMS)
    splits = 1 << (max(wanted, 1).bit_length() - 1)
    out = x.new_empty(splits + bool(lora), rows, outputs)
    base = (x, linear.weight, linear.bias, out, rows, outputs, inputs, splits)
    sizes = (row_class(rows), shape.columns, shape.depth, inputs % shape.depth == 0)
    if lora is None:
        gpu.launch(matmul_kernel, blocks * splits, *base, *sizes, shape=shape)
        return out
    fused_lora = gpu.shape(f"rider/{graph.load}")
    workers = min(gpu.programs(fused_lora), gpu.num_sms)
    gpu.launch(
        matmul_fused_lora_kernel,
        workers + blocks * splits,
        *(*base, *sizes, *lora.arguments(linear)),
        *(
            lora.jobs,
            lora.arrivals,
            workers,
            lora.rows,
            fused_lora.depth,
            fused_lora.columns,
            fused_lora.stages,
        ),
        shape=shape,
    )
    return out
