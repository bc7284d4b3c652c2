"""The two back ends side by side, on made-up batches."""

import numpy as np
import torch

from lorakeet.kernels.backend import BackendConfig
from lorakeet.kernels.batch import BLOCK_SIZE, NO_ADAPTER, Batch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def capacity(heads, dtype, windows=(0,), modules=1):
    return BackendConfig(DEVICE, dtype, heads, frozenset(windows), 128, 4096, modules, 64)


def ragged_batch(counts, cached, adapters=None, ranks=None):
    """Its pages are out of order, and half of those in the cache are not its own."""
    counts, cached = np.array(counts, np.int32), np.array(cached, np.int32)
    held = (-(-(counts + cached) // BLOCK_SIZE)).sum()
    return Batch(
        token_ids=np.zeros(counts.sum(), np.int32),
        query_lens=counts,
        context_lens=cached,
        adapters=np.array(adapters or [NO_ADAPTER] * len(counts), np.int32),
        lora_ranks=np.array(ranks or [0] * len(counts), np.int32),
        block_tables=np.random.default_rng(0).permutation(2 * held)[:held].astype(np.int32),
    )
