"""LoRA: shrink (x times A) and expand (that times B), for tiles of rows that share an adapter.

Both read the amount of work from memory and loop over it, so one CUDA graph serves any mix of adapters.
Ranks go in fixed slices of RANKS, as many as each module really has.

    work    [2]         the number of tiles, and of jobs
    tiles   [tiles, 4]  first row, rows, adapter, first job
    jobs    [jobs, 4]   first row, rows, adapter, first rank: one slice of one tile's ranks
    low     [jobs, modules, splits, ROWS, RANKS]   shrink's result; expand adds the splits in a fixed order
"""

from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Linear
from lorakeet.kernels.batch import Batch, Ints, spread, starts
from lorakeet.kernels.triton.adapter_table import RANK_ALIGN, A, B, read_module, unit
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait

RANKS = tl.constexpr(16)
MAX_SPLITS = tl.constexpr(8)
DEEP = tl.constexpr(64)


def plan(batch: Batch, rows: int) -> tuple[Ints, Ints]:
    """The tiles and the jobs of a batch. Rows with no adapter get tiles, but no jobs."""
    first_rows, counts, adapters, ranks = batch.runs()
    runs, places = spread(-(-counts // rows))
    slices = -(-ranks[runs] // RANKS.value)
    skipped = places * rows
    columns = [first_rows[runs] + skipped, np.minimum(counts[runs] - skipped, rows), adapters[runs]]
    tiles = np.stack([*columns, starts(slices)], 1)
    owners, places = spread(slices)
    jobs = tiles[owners]
    jobs[:, 3] = places * RANKS.value
    return tiles, jobs


@dataclass(frozen=True)
class LoraWork:
    """A batch's tables on the device, and the memory that the kernels use."""

    work: Tensor
    tiles: Tensor
    jobs: Tensor
    low: Tensor
    pool: Tensor
    arrivals: Tensor
    """A counter for each module, which starts the step at zero."""
    rows: int
    """Of one tile."""

    def arguments(self, linear: Linear) -> tuple[Tensor | int, ...]:
        modules = (linear.module, len(linear.output_sizes), *(*linear.output_sizes, 0, 0)[:3])
        return (self.work, self.tiles, self.low, self.pool, *modules)


@triton.jit
def read_task(task: tl.tensor) -> tl.tuple:
    return tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)


@triton.jit
def count_splits(shrinks: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """A few adapters' inputs are split, so that they still give every program some work."""
    return tl.minimum(tl.maximum(programs // tl.maximum(shrinks, 1), 1), MAX_SPLITS)


@triton.jit
def shrink_span(
    xs: tl.tensor,
    present: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    inputs: tl.tensor,
    length: tl.tensor,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """The rows at `xs`, [rows, 1], times up to RANKS of the rows of A at `a`, over `length` inputs."""
    rank, depth = tl.arange(0, RANKS)[None, :], tl.arange(0, DEPTH)
    xs, matrix = xs + depth[None, :], a + rank * inputs + depth[:, None]
    total = tl.zeros((xs.shape[0], RANKS), tl.float32)
    for block in tl.range(tl.cdiv(length, DEPTH), num_stages=STAGES):
        start = block * DEPTH
        left = tl.load(xs + start, present & (depth[None, :] < length - start), other=0.0)
        right = tl.load(matrix + start, (rank < ranks) & (depth[:, None] < length - start), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def expand_span(
    left: tl.tensor,
    outs: tl.tensor,
    present: tl.tensor,
    b: tl.tensor,
    strides: tl.tuple,
    ranks: tl.tensor,
    span: tl.tuple,
    scale: tl.tensor,
    adding: tl.tensor,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    MAY_ADD: tl.constexpr,
) -> None:
    """Shrunk rows times a span of B's outputs, into the rows at `outs`. `strides` are by output and rank."""
    begin, end = span
    left, depth = left.to(b.dtype.element_ty), tl.arange(0, left.shape[1])[:, None]
    for block in tl.range(tl.cdiv(end - begin, COLUMNS), num_stages=STAGES):
        column = begin + block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        right = tl.load(
            b + (column * strides[0] + depth * strides[1]), (depth < ranks) & (column < end), other=0.0
        )
        total = tl.dot(left, right, input_precision="ieee") * scale
        if MAY_ADD:
            total += tl.load(outs + column, present & (column < end) & adding, other=0.0)
        tl.store(outs + column, total, present & (column < end))


@triton.jit
def shrink_item(
    item: tl.tensor,
    splits: tl.tensor,
    x: tl.tensor,
    jobs: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    modules: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One job, for one module, over one split of the inputs."""
    first_row, count, adapter, first_rank = read_task(jobs + item // (splits * modules) * 4)
    a, rank, _ = read_module(pool, adapter, module + item // splits % modules, A)
    if first_rank < rank:
        row = tl.arange(0, ROWS)[:, None]
        span = tl.cdiv(inputs, splits * DEPTH) * DEPTH
        begin = item % splits * span
        xs, a = x + (first_row + row).to(tl.int64) * inputs + begin, a + first_rank * inputs + begin
        length = tl.minimum(span, inputs - begin)
        total = shrink_span(xs, row < count, a, rank - first_rank, inputs, length, DEPTH, STAGES)
        tl.store(low + (item * ROWS + row) * RANKS + tl.arange(0, RANKS)[None, :], total, row < count)


@triton.jit
def divide_outputs(
    tiles: tl.tensor, programs: tl.tensor, widths: tl.tuple, COLUMNS: tl.constexpr
) -> tl.tuple:
    """The outputs that one item of expand takes, so that each program gets about one; and a tile's items."""
    share = tl.cdiv(widths[0] + widths[1] + widths[2], tl.maximum(programs // tiles, 1))
    span = tl.cdiv(share, COLUMNS) * COLUMNS
    return span, tl.cdiv(widths[0], span) + tl.cdiv(widths[1], span) + tl.cdiv(widths[2], span)


@triton.jit
def locate_outputs(item: tl.tensor, span: tl.tensor, widths: tl.tuple) -> tl.tuple:
    """Of one of a tile's items: its module, that module's first column and width, and its first output."""
    second = tl.cdiv(widths[0], span)
    third = second + tl.cdiv(widths[1], span)
    which = (item >= second).to(tl.int32) + (item >= third).to(tl.int32)
    origin = (which > 0).to(tl.int32) * widths[0] + (which > 1).to(tl.int32) * widths[1]
    width = tl.where(which == 0, widths[0], tl.where(which == 1, widths[1], widths[2]))
    return which, origin, width, (item - tl.where(which == 0, 0, tl.where(which == 1, second, third))) * span


@triton.jit
def expand_ranks(
    place: tl.tuple,
    b: tl.tensor,
    strides: tl.tuple,
    first_rank: tl.tensor,
    ranks: tl.tensor,
    adding: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    MAY_ADD: tl.constexpr,
) -> None:
    """Up to DEPTH ranks of one item. `b` points at the first, and `strides` are by output and by rank."""
    out, row_stride, count, begin, end, low, job_stride, splits, scale = place
    row, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)
    rank = first_rank + depth[None, :]
    shrunk = low + rank // RANKS * job_stride + row * RANKS + rank % RANKS
    present = (row < count) & (depth[None, :] < ranks)
    left = tl.load(shrunk, present, other=0.0, cache_modifier=".cg")
    # Unrolled, the loads wait together; but larger tiles have no registers for that.
    if ROWS * DEPTH > RANKS * RANKS:
        for split in range(1, splits):
            left += tl.load(shrunk + split * ROWS * RANKS, present, other=0.0, cache_modifier=".cg")
    else:
        for split in tl.static_range(1, MAX_SPLITS):
            left += tl.load(
                shrunk + split * ROWS * RANKS, present & (split < splits), other=0.0, cache_modifier=".cg"
            )
    expand_span(
        left, out + row * row_stride, row < count, b, strides, ranks, (begin, end), scale, adding,
        COLUMNS, STAGES, MAY_ADD,
    )  # fmt: skip


@triton.jit
def expand_item(
    item: tl.tensor,
    division: tl.tuple,
    splits: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    modules: tl.tensor,
    widths: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """One tile, for a stretch of one module's outputs. Without ADD, rows with nothing to add get zeros."""
    span, items = division
    first_row, count, adapter, first_job = read_task(tiles + item // items * 4)
    which, origin, width, begin = locate_outputs(item % items, span, widths)
    b, rank, scale = read_module(pool, adapter, module + which, B)
    stride = widths[0] + widths[1] + widths[2]
    out += first_row.to(tl.int64) * stride + origin
    low += (first_job * modules + which) * splits * ROWS * RANKS
    end = tl.minimum(begin + span, width)
    place = (out, stride, count, begin, end, low, modules * splits * ROWS * RANKS, splits, scale)
    bulk = rank // RANK_ALIGN * RANK_ALIGN
    if (rank == bulk) & (rank <= RANKS):
        if (rank > 0) | (not ADD):
            expand_ranks(place, b, (bulk, 1), 0, bulk, ADD, ROWS, RANKS, COLUMNS, STAGES, ADD)
    else:
        for first in range(0, bulk, DEEP):
            adding = (first > 0) | ADD
            expand_ranks(
                place, b + first, (bulk, 1), first, bulk - first, adding, ROWS, DEEP, 64, STAGES, True
            )
            tl.debug_barrier()
        if bulk < rank:
            b += tl.cdiv(width * bulk, unit(pool)) * unit(pool)
            expand_ranks(
                place, b, (1, width), bulk, rank - bulk, (bulk > 0) | ADD, ROWS, RANKS, 64, STAGES, True
            )


@triton.jit(do_not_specialize=["module", "modules", "programs"])
def lora_shrink(
    x: tl.tensor,
    work: tl.tensor,
    jobs: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    modules: tl.tensor,
    inputs: tl.tensor,
    programs: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    shrinks = tl.load(work + 1) * modules
    splits = count_splits(shrinks, programs)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for item in range(tl.program_id(0), shrinks * splits, tl.num_programs(0)):
        shrink_item(item, splits, x, jobs, low, pool, module, modules, inputs, ROWS, DEPTH, STAGES)


@triton.jit(do_not_specialize=["module", "modules", "programs"])
def lora_expand(
    out: tl.tensor,
    work: tl.tensor,
    tiles: tl.tensor,
    low: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    modules: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    programs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    ADD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    widths = (first_width, second_width, third_width)
    splits = count_splits(tl.load(work + 1) * modules, programs)
    division = divide_outputs(tl.load(work), tl.num_programs(0), widths, COLUMNS)
    items = tl.load(work) * division[1]
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        expand_item(
            item, division, splits, out, tiles, low, pool, module, modules, widths, ROWS, COLUMNS, STAGES, ADD
        )


def shrink_programs(gpu: Gpu, rows: int) -> int:
    return gpu.programs(gpu.shape(f"shrink/{rows}"))


def shrink(gpu: Gpu, lora: LoraWork, x: Tensor, linear: Linear) -> None:
    shape = gpu.shape(f"shrink/{lora.rows}").shrunk(x.element_size() // 2, "depth")
    programs = gpu.programs(shape)
    gpu.launch(
        *(lora_shrink, programs, x, lora.work, lora.jobs, lora.low, lora.pool, linear.module),
        *(len(linear.output_sizes), x.shape[1], programs, lora.rows, shape.depth, shape.stages),
        shape=shape,
    )


def expand(gpu: Gpu, lora: LoraWork, out: Tensor, linear: Linear, add: bool) -> None:
    shape = gpu.shape(f"expand/{lora.rows}").shrunk(out.element_size() // 2, "columns")
    gpu.launch(
        lora_expand,
        gpu.programs(shape),
        *(out, *lora.arguments(linear)),
        *(shrink_programs(gpu, lora.rows), lora.rows, shape.columns, shape.stages, add),
        shape=shape,
    )
