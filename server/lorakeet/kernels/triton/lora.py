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

from lorakeet.kernels import packed
from lorakeet.kernels.backend import Linear
from lorakeet.kernels.batch import Batch, Ints, spread, starts
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.chain import admit_next, await_inputs

RANKS = tl.constexpr(16)
MAX_SPLITS = tl.constexpr(8)
GRAIN = tl.constexpr(packed.GRAIN)
UNIT = tl.constexpr(packed.UNIT)
FIELDS = tl.constexpr(len(packed.ENTRY.names or ()))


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
    rows: int
    """Of one tile."""

    def arguments(self, linear: Linear) -> tuple[Tensor | int, ...]:
        widths = (*linear.widths, 0, 0)[:3]
        return (self.work, self.tiles, self.jobs, self.low, self.pool, linear.module, *widths)


@triton.jit
def read_task(task: tl.tensor) -> tl.tuple:
    return tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)


@triton.jit
def unit(pool: tl.tensor) -> tl.tensor:
    return UNIT * 8 // pool.dtype.element_ty.primitive_bitwidth


@triton.jit
def read_module(pool: tl.tensor, adapter: tl.tensor, module: tl.tensor, MATRIX: tl.constexpr) -> tl.tuple:
    """From an adapter's own table: the address of a module's A (0) or B (1), its rank and its scale."""
    entry = pool.to(tl.pointer_type(tl.int32)) + adapter.to(tl.int64) * (UNIT // 4) + module * FIELDS
    offset = tl.load(entry + MATRIX, adapter >= 0, other=0)
    rank = tl.load(entry + 2, adapter >= 0, other=0)
    scale = tl.load(entry + 3, adapter >= 0, other=0).to(tl.float32, bitcast=True)
    return pool + (adapter.to(tl.int64) + offset) * unit(pool), rank, scale


@triton.jit
def count_splits(shrinks: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """A few adapters' inputs are split, so that they still give every program some work."""
    return tl.minimum(tl.maximum(programs // tl.maximum(shrinks, 1), 1), MAX_SPLITS)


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
) -> None:
    """One job, for one module, over one split of the inputs."""
    first_row, count, adapter, first_rank = read_task(jobs + item // (splits * modules) * 4)
    a, rank, _ = read_module(pool, adapter, module + item // splits % modules, 0)
    if first_rank < rank:
        row, ranks, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)[None, :], tl.arange(0, DEPTH)
        span = tl.cdiv(inputs, splits * DEPTH) * DEPTH
        begin = item % splits * span
        xs = x + (first_row + row).to(tl.int64) * inputs + depth[None, :]
        matrix = a + (first_rank + ranks) * inputs + depth[:, None]
        total = tl.zeros((ROWS, RANKS), tl.float32)
        for block in range(tl.cdiv(tl.minimum(span, inputs - begin), DEPTH)):
            start = begin + block * DEPTH
            left = tl.load(xs + start, (row < count) & (depth[None, :] < inputs - start), other=0.0)
            present = (first_rank + ranks < rank) & (depth[:, None] < inputs - start)
            right = tl.load(matrix + start, present, other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(low + (item * ROWS + row) * RANKS + ranks, total, row < count)


@triton.jit
def count_blocks(widths: tl.tuple, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.cdiv(widths[0], COLUMNS) + tl.cdiv(widths[1], COLUMNS) + tl.cdiv(widths[2], COLUMNS)


@triton.jit
def expand_item(
    item: tl.tensor,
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
    ADD: tl.constexpr,
) -> None:
    """One tile, for one block of one module's outputs. Without ADD, rows with nothing to add get zeros."""
    blocks = count_blocks(widths, COLUMNS)
    first_row, count, adapter, first_job = read_task(tiles + item // blocks * 4)
    block = item % blocks
    second = tl.cdiv(widths[0], COLUMNS)
    third = second + tl.cdiv(widths[1], COLUMNS)
    which = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
    block -= tl.where(which == 0, 0, tl.where(which == 1, second, third))
    width = tl.where(which == 0, widths[0], tl.where(which == 1, widths[1], widths[2]))
    origin = (which > 0).to(tl.int32) * widths[0] + (which > 1).to(tl.int32) * widths[1]
    b, rank, scale = read_module(pool, adapter, module + which, 1)

    row, ranks = tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)
    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    targets = out + (first_row + row).to(tl.int64) * (widths[0] + widths[1] + widths[2]) + origin + column
    inside = (row < count) & (column < width)
    if ADD:
        inside &= rank > 0
        before = tl.load(targets, inside)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    bulk = rank // GRAIN * GRAIN
    for piece in tl.range(tl.cdiv(rank, RANKS), num_stages=1):
        index = piece * RANKS + ranks[:, None]
        right = tl.load(b + column * bulk + index, (index < bulk) & (column < width), other=0.0)
        if (bulk < rank) & (piece == bulk // RANKS):
            rest = b + tl.cdiv(width * bulk, unit(pool)) * unit(pool) + (index - bulk) * width + column
            right += tl.load(rest, (index >= bulk) & (index < rank) & (column < width), other=0.0)
        shrunk = (
            low + (((first_job + piece) * modules + which) * splits * ROWS + row) * RANKS + ranks[None, :]
        )
        left = tl.load(shrunk, row < count, other=0.0, cache_modifier=".cg")
        # Unrolled, the loads wait together; but tall tiles have no registers for that, and few splits.
        if ROWS > RANKS:
            for split in range(1, splits):
                left += tl.load(shrunk + split * ROWS * RANKS, row < count, other=0.0, cache_modifier=".cg")
        else:
            for split in tl.static_range(1, MAX_SPLITS):
                present = (row < count) & (split < splits)
                left += tl.load(shrunk + split * ROWS * RANKS, present, other=0.0, cache_modifier=".cg")
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    total *= scale
    if ADD:
        total += before
    tl.store(targets, total, inside)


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
    CHAINED: tl.constexpr,
) -> None:
    shrinks = tl.load(work + 1) * modules
    splits = count_splits(shrinks, programs)
    await_inputs(CHAINED)
    admit_next(CHAINED)
    for item in range(tl.program_id(0), shrinks * splits, tl.num_programs(0)):
        shrink_item(item, splits, x, jobs, low, pool, module, modules, inputs, ROWS, DEPTH)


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
    ADD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    widths = (first_width, second_width, third_width)
    splits = count_splits(tl.load(work + 1) * modules, programs)
    items = tl.load(work) * count_blocks(widths, COLUMNS)
    await_inputs(CHAINED)
    admit_next(CHAINED)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        expand_item(item, splits, out, tiles, low, pool, module, modules, widths, ROWS, COLUMNS, ADD)


def shrink_programs(card: Card, rows: int) -> int:
    return card.multiprocessors * card.shape(f"shrink/{rows}").programs


def shrink(card: Card, lora: LoraWork, x: Tensor, linear: Linear) -> None:
    shape = card.shape(f"shrink/{lora.rows}").shrunk(x.element_size() // 2, "depth")
    programs = shrink_programs(card, lora.rows)
    lora_shrink[(programs,)](
        *(x, lora.work, lora.jobs, lora.low, lora.pool, linear.module, len(linear.widths), x.shape[1]),
        *(programs, lora.rows, shape.depth),
        **shape.options,
        **card.chaining,
    )


def expand(card: Card, lora: LoraWork, out: Tensor, linear: Linear, add: bool = True) -> None:
    shape = card.shape(f"expand/{lora.rows}")
    lora_expand[(card.multiprocessors * shape.programs,)](
        *(out, lora.work, lora.tiles, lora.low, lora.pool, linear.module, len(linear.widths)),
        *(*(*linear.widths, 0, 0)[:3], shrink_programs(card, lora.rows), lora.rows, shape.columns, add),
        **shape.options,
        **card.chaining,
    )
