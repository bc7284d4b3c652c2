"""Cuts a batch into the work of the LoRA kernels.

A tile is up to `tile_rows` consecutive rows that share an adapter. A job is one slice of one tile's ranks, so
an adapter costs only as many jobs as its own rank needs. The kernels read the numbers of tiles and jobs from
device memory, which lets one CUDA graph serve any mix of adapters.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Linear
from lorakeet.kernels.batch import Batch, Ints, exclusive_cumsum, expand_counts

# The entries of `counts`, and the columns of the tables of tiles and of jobs, which differ in their last.
NUM_TILES, NUM_JOBS = map(tl.constexpr, range(2))
FIRST_ROW, NUM_ROWS, ADAPTER, FIRST_JOB, WORK_COLUMNS = map(tl.constexpr, range(5))
FIRST_RANK = FIRST_JOB


class Tiling(NamedTuple):
    tile_rows: int
    job_ranks: int


DECODE, PREFILL, HIGH_RANK = Tiling(16, 16), Tiling(64, 16), Tiling(128, 128)
"""The first two run the kernels of `lora`, and the last those of `lora_high_rank`."""
HIGH_RANK_MIN_ROWS = 1024
"""The high-rank kernels have no split-K, so fewer rows would leave most of the GPU idle."""
MAX_LOW_RANK = 64
MAX_MODULES = 6
"""Of one `Linear`. `LoraWork.shrunk` has room for this many."""


def choose_tiling(batch: Batch, max_decode_rows: int) -> Tiling:
    if len(batch.token_ids) <= max_decode_rows:
        return DECODE
    high_rank = batch.lora_ranks.max() > MAX_LOW_RANK and len(batch.token_ids) >= HIGH_RANK_MIN_ROWS
    return HIGH_RANK if high_rank else PREFILL


def count_jobs(batch: Batch, tiling: Tiling) -> int:
    segments = batch.segments
    return int((-segments.num_rows // tiling.tile_rows * (-segments.lora_ranks // tiling.job_ranks)).sum())


def plan(batch: Batch, tiling: Tiling) -> tuple[Ints, Ints]:
    """The tables of tiles and of jobs. Rows with no adapter get tiles, but no jobs."""
    segments = batch.segments
    owners, indices = expand_counts(-(-segments.num_rows // tiling.tile_rows))
    jobs_per_tile = -(-segments.lora_ranks[owners] // tiling.job_ranks)
    skipped = indices * tiling.tile_rows
    num_rows = np.minimum(segments.num_rows[owners] - skipped, tiling.tile_rows)
    first_jobs = exclusive_cumsum(jobs_per_tile)
    tiles = np.stack(
        [segments.first_rows[owners] + skipped, num_rows, segments.adapters[owners], first_jobs], 1
    )
    owners, indices = expand_counts(jobs_per_tile)
    jobs = tiles[owners]
    jobs[:, FIRST_RANK.value] = indices * tiling.job_ranks
    return tiles, jobs


@dataclass(frozen=True, kw_only=True)
class LoraWork:
    """A batch's plan on the device, and the buffers that the kernels use."""

    tiling: Tiling
    max_rank: int
    """The batch's largest. Kernels in a CUDA graph must not depend on it."""
    counts: Tensor
    tiles: Tensor
    jobs: Tensor
    row_adapters: Tensor
    shrunk: Tensor
    """x @ A.T, as [jobs, modules, K splits, tile_rows, job_ranks]."""
    pool: Tensor
    barriers: Tensor
    """For the fused matmul, a counter for each module. They are zero when a step starts."""


def module_arguments(linear: Linear) -> dict[str, object]:
    """How the kernels are told of a `Linear`'s modules.

    A kernel is compiled for each length of `sizes`, so up to three modules share one, padded with zeros.
    """
    num_modules = len(linear.output_sizes)
    sizes = (*linear.output_sizes, *[0] * (3 - num_modules))
    return {"module": linear.module, "num_modules": num_modules, "sizes": sizes}


@triton.jit
def load_work(table_ptr: tl.tensor, index: tl.tensor) -> tl.tuple:
    """A tile or a job: its first row, its number of rows, its adapter, and its first job or first rank."""
    ptr = table_ptr + index * WORK_COLUMNS
    return tl.load(ptr + FIRST_ROW), tl.load(ptr + NUM_ROWS), tl.load(ptr + ADAPTER), tl.load(ptr + FIRST_JOB)


@triton.jit
def count_outputs(sizes: tl.tuple) -> tl.tensor:
    total = sizes[0]
    for which in tl.static_range(1, len(sizes)):
        total += sizes[which]
    return total


@triton.jit
def count_spans(sizes: tl.tuple, span: tl.tensor) -> tl.tensor:
    """Each module's outputs are cut into spans of their own."""
    total = tl.cdiv(sizes[0], span)
    for which in tl.static_range(1, len(sizes)):
        total += tl.cdiv(sizes[which], span)
    return total


@triton.jit
def select(values: tl.tuple, index: tl.tensor, FIRST: tl.constexpr = 0) -> tl.tensor:
    """values[index], for an index that is known only at run time."""
    if len(values) == FIRST + 1:
        return values[FIRST]
    else:  # noqa: RET505
        return tl.where(index == FIRST, values[FIRST], select(values, index, FIRST + 1))


@triton.jit
def locate_span(index: tl.tensor, sizes: tl.tuple, span: tl.tensor) -> tl.tuple:
    """A span's module, that module's first column and size, and the span's start in the module."""
    first_spans = (0, tl.cdiv(sizes[0], span))
    for n in tl.static_range(1, len(sizes) - 1):
        first_spans = first_spans + (first_spans[n] + tl.cdiv(sizes[n], span),)  # type: ignore[assignment]  # noqa: RUF005
    which, first_column = 0, 0
    for n in tl.static_range(1, len(sizes)):
        which += (index >= first_spans[n]).to(tl.int32)
    for n in tl.static_range(len(sizes) - 1):
        first_column += tl.cast(which > n, tl.int32) * sizes[n]
    return which, first_column, select(sizes, which), (index - select(first_spans, which)) * span
