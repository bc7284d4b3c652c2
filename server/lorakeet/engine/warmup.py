"""Made-up batches that between them launch every kernel, so that no request waits for one to compile."""

from collections.abc import Sequence

import numpy as np

from lorakeet.kernels.backend import GraphKey
from lorakeet.kernels.batch import BLOCK_SIZE, NO_ADAPTER, Batch


def dummy_batch(counts: list[int], adapter: int = NO_ADAPTER, has_dora_bias_or_norm: bool = False) -> Batch:
    """Sequences that all scribble on the first page."""
    sizes = np.array(counts, np.int32)
    return Batch(
        token_ids=np.zeros(sum(counts), np.int32),
        query_lens=sizes,
        context_lens=np.zeros_like(sizes),
        adapters=np.full_like(sizes, adapter),
        lora_ranks=np.full_like(sizes, adapter != NO_ADAPTER),
        block_tables=np.zeros((-(-sizes // BLOCK_SIZE)).sum(), np.int32),
        has_dora_bias_or_norm=has_dora_bias_or_norm,
    )


def warmup_batches(
    graphs: Sequence[GraphKey], longest: int, max_tokens: int
) -> list[tuple[Batch, GraphKey | None]]:
    """Kernels vary with the power of two that the rows come to. The pool must start with a table of zeros."""
    cases: list[tuple[Batch, GraphKey | None]] = []
    for rows in sorted(
        {min(1 << power, max_tokens) for power in [0, *range(4, max_tokens.bit_length() + 1)]}
    ):
        counts = [min(longest, rows - done) for done in range(0, rows, longest)]
        cases += [(dummy_batch(counts, *kind), None) for kind in [(NO_ADAPTER, False), (0, False), (0, True)]]
    return cases + [(dummy_batch([1]), graph) for graph in graphs]
