"""Made-up batches that between them launch every kernel, so that no request waits for one to compile."""

from collections.abc import Sequence

import numpy as np

from lorakeet.kernels.backend import Graph
from lorakeet.kernels.batch import NO_ADAPTER, PAGE, Batch


def blank_batch(counts: list[int], adapter: int = NO_ADAPTER, rare: bool = False) -> Batch:
    """Sequences that all scribble on the first page."""
    sizes = np.array(counts, np.int32)
    return Batch(
        tokens=np.zeros(sum(counts), np.int32),
        counts=sizes,
        cached=np.zeros_like(sizes),
        adapters=np.full_like(sizes, adapter),
        ranks=np.full_like(sizes, adapter != NO_ADAPTER),
        pages=np.zeros((-(-sizes // PAGE)).sum(), np.int32),
        rare=rare,
    )


def rehearsals(graphs: Sequence[Graph], longest: int, max_tokens: int) -> list[tuple[Batch, Graph | None]]:
    """Kernels vary with the power of two that the rows come to. The pool must start with a table of zeros."""
    cases: list[tuple[Batch, Graph | None]] = []
    for rows in sorted(
        {min(1 << power, max_tokens) for power in [0, *range(4, max_tokens.bit_length() + 1)]}
    ):
        counts = [min(longest, rows - done) for done in range(0, rows, longest)]
        cases += [(blank_batch(counts, *kind), None) for kind in [(NO_ADAPTER, False), (0, False), (0, True)]]
    return cases + [(blank_batch([1]), graph) for graph in graphs]
