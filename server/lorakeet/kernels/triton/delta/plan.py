"""Cuts a batch's prefills into the work of the kernels.

A run is rows of one sequence after which its state is stored: up to a snapshot, or to its end. A chunk is up
to `chunk_rows` rows of one run.
"""

import numpy as np
import triton.language as tl

from lorakeet.kernels.batch import Batch, Ints, exclusive_cumsum, expand_counts

# The columns of the three tables, which share the first two.
FIRST_ROW, NUM_ROWS = map(tl.constexpr, range(2))
POSITION, SOURCE = map(tl.constexpr, range(2, 4))
"""Of prefills and chunks: the first row's position, and the slot that the sequence starts from."""
FIRST_RUN, END_RUN, PREFILL_COLUMNS = map(tl.constexpr, range(4, 7))
ROWS_BEFORE, CHUNK_COLUMNS = map(tl.constexpr, range(4, 6))
"""ROWS_BEFORE counts the sequence's earlier rows in this batch."""
FIRST_CHUNK, TARGET, RUN_COLUMNS = map(tl.constexpr, range(2, 5))


def plan_prefills(batch: Batch, chunk_rows: int) -> tuple[Ints, Ints, Ints]:
    """The tables of prefills, longest first, of runs, and of chunks."""
    slots, seqs = batch.state_slots, np.arange(batch.num_decodes, len(batch.query_lens))
    ends = np.concatenate([slots.snapshots, np.stack([seqs, batch.query_lens[seqs], slots.targets[seqs]], 1)])
    run_seqs, run_ends, targets = ends[np.argsort(ends[:, 0], kind="stable")].T
    first_runs, end_runs = np.searchsorted(run_seqs, [seqs, seqs + 1])
    run_starts = np.roll(run_ends, 1)
    run_starts[first_runs] = 0
    num_chunks = -((run_starts - run_ends) // chunk_rows)
    owners, indices = expand_counts(num_chunks)
    chunk_seqs, rows_before = run_seqs[owners], run_starts[owners] + indices * chunk_rows
    prefills = [
        batch.query_starts[seqs],
        batch.query_lens[seqs],
        batch.context_lens[seqs],
        slots.sources[seqs],
        first_runs,
        end_runs,
    ]
    runs = [
        batch.query_starts[run_seqs] + run_starts,
        run_ends - run_starts,
        exclusive_cumsum(num_chunks),
        targets,
    ]
    chunks = [
        batch.query_starts[chunk_seqs] + rows_before,
        np.minimum(run_ends[owners] - rows_before, chunk_rows),
        batch.context_lens[chunk_seqs] + rows_before,
        slots.sources[chunk_seqs],
        rows_before,
    ]
    return (
        np.stack(prefills, 1, dtype=np.int32)[np.argsort(-batch.query_lens[seqs], kind="stable")],
        np.stack(runs, 1, dtype=np.int32),
        np.stack(chunks, 1, dtype=np.int32),
    )
