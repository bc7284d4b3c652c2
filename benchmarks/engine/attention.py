"""The attention kernels alone, against their floors and against the PyTorch back end."""

import math
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.engine.floors import BYTES_PER_SECOND, FLOPS
from benchmarks.engine.session import Session
from lorakeet.engine.tuning.bench import replay_ms
from lorakeet.kernels.backend import AttentionHeads, BackendConfig
from lorakeet.kernels.batch import BLOCK_SIZE, NO_ADAPTER, Batch
from lorakeet.kernels.pytorch.attention import PagedAttention
from lorakeet.kernels.triton.backend import TritonBackend

LLAMA = AttentionHeads(32, 8, 128, 128**-0.5)
_COLD_BYTES = 256 << 20
"""Small cases are run on this much different memory in turn, so that none is found in L2."""


def run(session: Session) -> None:
    session.stop()
    row = session.table("Decode attention", "batch", "context", "MB", "µs", "of bandwidth", "PyTorch µs")
    for batch in 1, 8, 32, 256:
        for context in 512, 2048, 8192, 32768:
            size = _bytes(LLAMA, batch, context)
            us, plain = _measure(LLAMA, batch, context, 1, yardstick=size < 2 << 30)
            row(batch, context, size / 1e6, us, f"{size / us * 1e6 / BYTES_PER_SECOND:.0%}", plain)
    row = session.table("Extend attention", "prompts", "tokens", "µs", "of peak FLOPs", "PyTorch µs")
    for batch, context in (16, 512), (4, 2048), (1, 8192), (1, 32768):
        us, plain = _measure(LLAMA, batch, context, context, yardstick=context <= 8192)
        row(batch, context, us, f"{2 * batch * context**2 * 32 * 128 / us * 1e6 / FLOPS:.0%}", plain)
    row = session.table("Head sizes, µs", "size", "decode, 32 x 2,048", "of bandwidth", "extend, 4 x 2,048")
    for heads in [
        *(AttentionHeads(32, 8, size, size**-0.5) for size in (64, 80, 96, 128, 256)),
        AttentionHeads(16, 1, 576, 0.1, 0, 512),
    ]:
        decode, extend = (_measure(heads, batch, 2048, new)[0] for batch, new in ((32, 1), (4, 2048)))
        row(
            heads.head_dim, decode, f"{_bytes(heads, 32, 2048) / decode * 1e6 / BYTES_PER_SECOND:.0%}", extend
        )


def _bytes(heads: AttentionHeads, batch: int, context: int) -> int:
    return 2 * math.prod(heads.cache_shape(batch * context // BLOCK_SIZE))


def _measure(
    heads: AttentionHeads, sequences: int, context: int, new: int, yardstick: bool = False
) -> tuple[float, float | None]:
    device, pages = torch.device("cuda"), sequences * context // BLOCK_SIZE
    counts = np.full(sequences, new, np.int32)
    shuffled = np.random.default_rng(0).permutation(pages).astype(np.int32)
    nobody = np.full_like(counts, NO_ADAPTER)
    batch = Batch(np.zeros(counts.sum(), np.int32), counts, context - counts, nobody, 0 * counts, shuffled)
    turns = -(-_COLD_BYTES // _bytes(heads, sequences, context)) if new == 1 else 1
    caches = torch.randn(turns, *heads.cache_shape(pages), dtype=torch.bfloat16, device=device)
    whole = caches.new_empty(len(batch.token_ids), heads.num_heads, heads.head_dim).normal_()
    queries, tails = (part.contiguous() for part in whole.tensor_split([heads.v_head_dim], dim=2))
    step = TritonBackend(
        BackendConfig(device, caches.dtype, heads, frozenset([0]), sequences, pages, 1, 64)
    ).begin(batch)

    def microseconds(attend: Callable[[torch.Tensor], object]) -> float:
        rounds = 4 if new == 1 and _bytes(heads, sequences, context) < 2 << 30 else 1
        return replay_ms(lambda: [attend(cache) for cache in [*caches] * rounds], 3) * 1e3 / turns / rounds

    ours = microseconds(
        lambda cache: step.attention.attend(
            queries, tails if heads.latent_dim else None, cache, 0, step.tables
        )
    )
    if not yardstick:
        return ours, None
    plain = PagedAttention(batch, heads, 0, device)
    return ours, microseconds(lambda cache: plain.attend(whole, cache))
