"""Gated DeltaNet's kernels alone, for one layer of Qwen3.5-9B."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.engine.floors import BYTES_PER_SECOND
from benchmarks.engine.session import Session
from lorakeet.engine.tuning.step_bench import replay_ms
from lorakeet.engine.warmup import dummy_batch
from lorakeet.kernels.backend import BackendConfig, DeltaWeights, Norm, StateCache
from lorakeet.kernels.batch import StateSlots
from lorakeet.kernels.kv_cache import AttentionHeads, CacheSpec, StateSpec
from lorakeet.kernels.triton.backend import TritonBackend

SPEC = StateSpec(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, conv_width=4)
_OUTPUTS = SPEC.num_value_heads * SPEC.value_dim
_INPUTS = SPEC.conv_channels + _OUTPUTS + 2 * SPEC.num_value_heads
_COLD_SLOTS = 256
"""A small batch is run on this many different states in turn, so that none is found in L2."""


def run(session: Session) -> None:
    session.stop()
    row = session.table("Gated DeltaNet", "sequences", "tokens", "µs", "floor")
    for num_seqs, num_tokens in (1, 1), (8, 1), (32, 1), (256, 1), (16, 512), (4, 2048), (1, 8192):
        moved = num_seqs * (2 * SPEC.slot_bytes(torch.bfloat16) + 2 * num_tokens * (_INPUTS + _OUTPUTS))
        row(num_seqs, num_tokens, _microseconds(num_seqs, num_tokens), moved / BYTES_PER_SECOND * 1e6)


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _microseconds(num_seqs: int, num_tokens: int) -> float:
    dtype, slots = torch.bfloat16, np.arange(num_seqs, dtype=np.int32)
    config = BackendConfig(
        device=torch.device("cuda"),
        dtype=dtype,
        cache_specs=(CacheSpec(AttentionHeads(16, 4, 256, 1.0), dtype),),
        max_num_seqs=num_seqs,
        max_model_len=num_tokens,
        num_modules=1,
        pool_bytes=64,
        state_spec=SPEC,
    )
    states = StateSlots(slots, slots, np.zeros_like(slots), np.empty((0, 3), np.int32))
    ops = TritonBackend(config).prepare(replace(dummy_batch([num_tokens] * num_seqs), states=states))
    weights = DeltaWeights(
        conv=_random(SPEC.conv_width, SPEC.conv_channels),
        decay_rate=_random(SPEC.num_value_heads).exp(),
        dt_bias=_random(SPEC.num_value_heads),
        norm=Norm(_random(SPEC.value_dim), None, 1e-6, 0),
    )
    caches = [
        StateCache(_random(*SPEC.conv_shape(num_seqs), dtype=dtype), _random(*SPEC.recurrent_shape(num_seqs)))
        for _ in range(max(_COLD_SLOTS // num_seqs, 2) if num_tokens == 1 else 2)
    ]
    projected = _random(1, num_seqs * num_tokens, _INPUTS, dtype=dtype)
    ms = replay_ms(lambda: [ops.gated_delta(projected, weights, cache) for cache in caches], 3)
    return ms * 1e3 / len(caches)
