"""The base product for a few rows, where the time is that of reading the weights.

Beside the library's, it has two gains: it starts to read weights while the kernel before it still runs, and
LoRA rides in the same launch, as further programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Addends, Linear
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.chain import admit_next, await_inputs, prefetch
from lorakeet.kernels.triton.lora import (
    LoraWork,
    count_splits,
    divide_outputs,
    expand_item,
    prefetch_items,
    shrink_item,
)
from lorakeet.kernels.triton.shapes import Shape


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
    ahead: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """COLUMNS outputs of every row, over one split of the inputs. The weights are the dot's left side."""
    split = program % splits
    column = program // splits * COLUMNS + tl.arange(0, COLUMNS)
    row, depth = tl.arange(0, ROWS), tl.arange(0, DEPTH)
    span = tl.cdiv(inputs, splits * DEPTH) * DEPTH
    begin = split * span
    length = tl.minimum(span, inputs - begin)
    lines = weight + tl.minimum(column, outputs - 1).to(tl.int64) * inputs + begin
    if CHAINED and EVEN:
        size = tl.minimum(ahead, length) * (weight.dtype.element_ty.primitive_bitwidth // 8)
        prefetch(lines, size)
    await_inputs(CHAINED)
    admit_next(CHAINED)
    weights = lines[:, None] + depth[None, :]
    xs = x + row[None, :] * inputs + begin + depth[:, None]
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for block in range(tl.cdiv(length, DEPTH)):
        start = block * DEPTH
        if EVEN:
            left = tl.load(weights + start, eviction_policy="evict_first")
            right = tl.load(xs + start, row[None, :] < rows, other=0.0)
        else:
            present = depth < inputs - begin - start
            left = tl.load(weights + start, present[None, :], other=0.0)
            right = tl.load(xs + start, (row[None, :] < rows) & present[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, (column < outputs) & (split == 0), other=0.0)[:, None]
    targets = out + (split * rows + row[None, :]) * outputs + column[:, None]
    tl.store(targets, total, (row[None, :] < rows) & (column[:, None] < outputs))


@triton.jit(do_not_specialize=["rows", "splits", "ahead"])
def base_product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    splits: tl.tensor,
    ahead: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """x is [rows, inputs], weight is [outputs, inputs], out is [splits, rows, outputs]."""
    multiply_block(
        tl.program_id(0), x, weight, bias, out, rows, outputs, inputs, splits, ahead,
        ROWS, COLUMNS, DEPTH, EVEN, CHAINED,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "rows",
        "splits",
        "ahead",
        "module",
        "modules",
        "workers",
        "crew_per_job",
        "lora_ahead",
    ]
)
def base_product_with_lora(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    splits: tl.tensor,
    ahead: tl.tensor,
    work: tl.tensor,
    tiles: tl.tensor,
    jobs: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    modules: tl.tensor,
    arrivals: tl.tensor,
    workers: tl.tensor,
    crew_per_job: tl.tensor,
    lora_ahead: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    TILE: tl.constexpr,
    SHRINK_DEPTH: tl.constexpr,
    EXPAND_COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The first `workers` programs shrink, wait for one another, and expand into one more term of `out`.

    They can all be resident at once, since there are no more of them than fit on the card, and no other
    program waits for anything. `arrivals` has a counter for each module, which starts the step at zero.
    """
    program = tl.program_id(0)
    if program >= workers:
        multiply_block(
            program - workers, x, weight, bias, out, rows, outputs, inputs, splits, ahead,
            ROWS, COLUMNS, DEPTH, EVEN, CHAINED,
        )  # fmt: skip
    else:
        widths = (first_width, second_width, third_width)
        tile_count, job_count = tl.load(work), tl.load(work + 1)
        # A few adapters need few workers, and the others' places are better left to the base product.
        crew = tl.minimum(workers, job_count * crew_per_job)
        if program < crew:
            pieces = count_splits(job_count * modules, crew)
            division = divide_outputs(tile_count, crew, widths, EXPAND_COLUMNS)
            shrinks, expands = job_count * modules * pieces, tile_count * division[1]
            if CHAINED and EVEN:
                prefetch_items(
                    program,
                    shrinks,
                    expands,
                    division,
                    pieces,
                    tiles,
                    jobs,
                    pool,
                    module,
                    modules,
                    inputs,
                    widths,
                    lora_ahead,
                    SHRINK_DEPTH,
                )
            await_inputs(CHAINED)
            admit_next(CHAINED)
            if program < shrinks:
                for item in range(program, shrinks, crew):
                    shrink_item(
                        item, pieces, x, jobs, low, pool, module, modules, inputs, TILE, SHRINK_DEPTH, STAGES
                    )
                tl.debug_barrier()
                tl.atomic_add(arrivals + module, 1, sem="release")
            if program < expands:
                while tl.atomic_add(arrivals + module, 0, sem="acquire") < tl.minimum(shrinks, crew):
                    pass
                term = out + splits * rows * outputs
                for item in range(program, expands, crew):
                    expand_item(
                        item, division, pieces, term, tiles, low, pool, module, modules, widths,
                        TILE, EXPAND_COLUMNS, STAGES, False,
                    )  # fmt: skip


def multiply(
    card: Card, shape: Shape, x: Tensor, linear: Linear, lora: LoraWork | None, arrivals: Tensor | None
) -> Addends:
    rows, inputs = x.shape
    outputs = len(linear.weight)
    blocks = triton.cdiv(outputs, shape.columns)
    splits = shape.splits
    out = x.new_empty(splits + bool(lora), rows, outputs, dtype=torch.float32)
    base = (x, linear.weight, linear.bias, out, rows, outputs, inputs, splits, shape.ahead)
    sizes = (shape.rows, shape.columns, shape.depth, inputs % shape.depth == 0)
    if lora is None:
        base_product[(blocks * splits,)](*base, *sizes, **shape.options, **card.chaining)
    else:
        rider = card.shape("rider")
        workers = card.multiprocessors * rider.programs
        base_product_with_lora[(workers + blocks * splits,)](
            *(
                *base,
                *lora.arguments(linear),
                len(linear.widths),
                arrivals,
                workers,
                rider.splits,
                rider.ahead,
            ),
            *(*sizes, lora.rows, rider.depth, rider.columns, rider.stages),
            **shape.options,
            **card.chaining,
        )
    return out
