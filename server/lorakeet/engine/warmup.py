"""Dummy batches that between them launch every kernel, so that no request waits for one to compile."""

from collections.abc import Sequence

import numpy as np

from lorakeet.kernels.backend import GraphKey
from lorakeet.kernels.batch import NO_ADAPTER, Batch, BlockTables
from lorakeet.kernels.kv_cache import blocks_for
from lorakeet.kernels.sampling import SAMPLING_ROW, SamplingMetadata, SamplingRow

_RANK_CLASSES = (16, 64, 128)
"""Prefill picks its LoRA kernels by the batch's largest rank."""


def dummy_batch(
    query_lens: list[int],
    num_cache_groups: int = 1,
    *,
    lora_rank: int = 0,
    has_dora_bias_or_norm: bool = False,
) -> Batch:
    """Every sequence uses block 0. With a rank, they use the adapter at address 0."""
    lens = np.array(query_lens, np.int32)
    block_tables = BlockTables(np.zeros(blocks_for(max(query_lens)), np.int32), np.zeros_like(lens))
    return Batch(
        token_ids=np.zeros(sum(query_lens), np.int32),
        query_lens=lens,
        context_lens=np.zeros_like(lens),
        adapters=np.full_like(lens, 0 if lora_rank else NO_ADAPTER),
        lora_ranks=np.full_like(lens, lora_rank),
        block_tables=(block_tables,) * num_cache_groups,
        has_dora_bias_or_norm=has_dora_bias_or_norm,
    )


def dummy_sampling() -> SamplingMetadata:
    """For one row. The sampling kernels are the same for all settings."""
    return SamplingMetadata(
        rows=np.array([SamplingRow()], SAMPLING_ROW),
        bias_token_ids=np.empty(0, np.int32),
        bias_values=np.empty(0, np.float32),
        bitmasks=np.empty((0, 1), np.int32),
    )


def warmup_batches(
    graph_keys: Sequence[GraphKey], *, num_cache_groups: int, max_model_len: int, max_num_batched_tokens: int
) -> list[tuple[Batch, GraphKey | None]]:
    """Kernels vary with the power of two that the number of rows rounds to.

    The adapter pool must start with a table of zeros, which is an adapter that changes nothing.
    """
    batches: list[tuple[Batch, GraphKey | None]] = []
    powers = [0, 1, *range(4, max_num_batched_tokens.bit_length() + 1)]
    for num_rows in sorted({min(1 << power, max_num_batched_tokens) for power in powers}):
        query_lens = [min(max_model_len, num_rows - done) for done in range(0, num_rows, max_model_len)]
        variants = [dummy_batch(query_lens, num_cache_groups, lora_rank=rank) for rank in (0, *_RANK_CLASSES)]
        variants.append(dummy_batch(query_lens, num_cache_groups, lora_rank=1, has_dora_bias_or_norm=True))
        batches += [(batch, None) for batch in variants]
    return batches + [(dummy_batch([1], num_cache_groups), key) for key in graph_keys]
