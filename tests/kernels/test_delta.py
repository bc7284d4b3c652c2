"""Gated DeltaNet's Triton kernels against the PyTorch back end in float32."""

import dataclasses

import numpy as np
import pytest
import torch
from msgspec import structs

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import DeltaWeights, GraphKey, Norm, StateCache
from lorakeet.kernels.batch import NO_SLOT, StateSlots
from lorakeet.kernels.kv_cache import AttentionHeads, StateSpec
from lorakeet.kernels.pytorch.ops import TorchOps
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from tests.support.kernels import DEVICE, assert_close, backend_config, ragged_batch, random, with_saved_norms

ODD = StateSpec(num_key_heads=1, num_value_heads=2, key_dim=12, value_dim=40, conv_width=4)
QWEN_9B, QWEN_27B, QWEN_27B_OF_8_RANKS = (
    StateSpec(*heads, 128, 128, 4) for heads in [(16, 32), (16, 48), (2, 6)]
)
CASES = [
    (ODD, torch.float32),
    (StateSpec(2, 2, 16, 16, 3), torch.float16),
    *(
        pytest.param(spec, dtype, marks=pytest.mark.gpu)
        for spec, dtype in [
            (QWEN_9B, torch.float32),
            (QWEN_9B, torch.float16),
            (QWEN_9B, torch.bfloat16),
            (QWEN_27B, torch.bfloat16),
            (QWEN_27B_OF_8_RANKS, torch.bfloat16),
        ]
    ),
]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SHORT = 37
LONG = 3000 if DEVICE.type == "cuda" else SHORT
NUM_SLOTS = 12


def make_batch(sequences, snapshots=()):
    """Each sequence is its query length, context length, source, target, and whether it repeats a token."""
    query_lens, context_lens, *columns = np.array(sequences, np.int32).T.copy()
    states = StateSlots(*columns, np.array(snapshots, np.int32).reshape(-1, 3))
    return dataclasses.replace(ragged_batch(query_lens, context_lens), states=states)


def make_inputs(spec, dtype, num_partials, num_rows):
    torch.manual_seed(0)
    num_heads = spec.num_value_heads
    weights = DeltaWeights(
        conv=random(spec.conv_width, spec.conv_channels) / 2,
        decay_rate=torch.logspace(-3, 0.5, num_heads, device=DEVICE),
        dt_bias=random(num_heads),
        norm=Norm(random(spec.value_dim), None, 1e-6, 1),
    )
    row_size = spec.conv_channels + num_heads * (spec.value_dim + 2)
    return random(num_partials, num_rows, row_size, dtype=dtype), weights


def check(spec, batch, projected, weights, graph=None, configs=None, looser=1):
    """Slots that no sequence starts from hold NaN, so that reading one shows, and so does a stray write."""
    dtype, slots, num_rows = projected.dtype, batch.state_slots, len(batch.token_ids)
    batch, pool = with_saved_norms(batch, 2, spec.value_dim)
    cache = StateCache(
        random(*spec.conv_shape(NUM_SLOTS), dtype=dtype), random(*spec.recurrent_shape(NUM_SLOTS))
    )
    for tensor in cache:
        tensor[np.setdiff1d(range(NUM_SLOTS), slots.sources)] = torch.nan
    for row in np.flatnonzero(slots.repeats):
        last_input = projected[:, row, : spec.conv_channels].float().sum(0)
        cache.conv[slots.sources[row], batch.context_lens[row] % spec.conv_width] = last_input
    wanted_cache = StateCache(*(tensor.to(torch.float32, copy=True) for tensor in cache))
    config = backend_config(AttentionHeads(1, 1, 16, 1.0), dtype, num_modules=2, state_spec=spec)
    gpu = Gpu.of(DEVICE, dtype)
    backend = TritonBackend(config, dataclasses.replace(gpu, configs=gpu.configs | (configs or {})), pool)
    summed = projected[:, :num_rows].float().sum(0, keepdim=True)
    if batch.has_prefill:  # Its partials are added first, into the model's dtype.
        summed = summed.to(dtype).float()
    wanted = TorchOps(batch, config, backend.sampled_tokens, pool).gated_delta(summed, weights, wanted_cache)

    out = backend.prepare(batch, graph).gated_delta(projected, weights, cache)

    assert_close(out[:num_rows], wanted, looser * TOLERANCES[dtype])
    used = np.isin(range(NUM_SLOTS), [*slots.sources, *slots.targets, *slots.snapshots[:, 2]])
    for tensor, wanted_tensor in zip(cache, wanted_cache, strict=True):
        assert_close(tensor[used], wanted_tensor[used], looser * TOLERANCES[dtype])
        assert tensor[~used].isnan().all()


@pytest.mark.parametrize(("spec", "dtype"), CASES)
def test_decodes_in_a_graph_start_from_any_slot_and_store_to_any(spec, dtype):
    in_place, moved, new, repeated = (1, 6, 0, 0, 0), (1, 17, 1, 2, 0), (1, 0, NO_SLOT, 3, 0), (1, 8, 4, 4, 1)
    batch = make_batch([in_place, moved, new, repeated, (1, 17, 1, NO_SLOT, 0)])
    check(spec, batch, *make_inputs(spec, dtype, 3, 8), GraphKey(8, "many", True))


@pytest.mark.parametrize(("spec", "dtype"), CASES)
def test_prefills_beside_a_decode_store_their_snapshots_and_their_last_states(spec, dtype):
    decode, shorter_than_the_convolution = (1, 5, 0, 0, 0), (2, 7, 1, 1, 0)
    # Among thousands of rows, a tiny head's output now and then cancels, and the norm magnifies its rounding.
    long = SHORT if spec.key_dim < 128 and dtype != torch.float32 else LONG
    batch = make_batch(
        [decode, shorter_than_the_convolution, (long, 18, 2, 2, 0), (3, 0, NO_SLOT, 3, 0), (2, 9, 4, 5, 0)],
        snapshots=[(2, 1, 6), (2, long - 2, 7), (3, 2, 8)],
    )
    check(spec, batch, *make_inputs(spec, dtype, 2, long + 8))


@pytest.mark.parametrize("chunk_rows", [32, 64])
def test_a_prompt_of_one_token_repeated_is_right_in_float16(chunk_rows):
    """With equal keys, no decay and beta near 1, a chunk's triangular system is at its worst."""
    spec = QWEN_9B if DEVICE.type == "cuda" else StateSpec(1, 1, 16, 16, 4)
    projected, weights = make_inputs(spec, torch.float16, 1, 1)
    projected[..., -2 * spec.num_value_heads :] = 5
    weights.decay_rate.fill_(1e-4)
    config = Gpu.of(DEVICE, torch.float16).config("delta/scan")
    configs = {"delta/scan": structs.replace(config, block_m=chunk_rows, num_stages=2)}
    # At a real head's size, twice as many rounded terms cancel in a chunk of 64.
    batch, looser = make_batch([(64, 0, NO_SLOT, 0, 0)]), chunk_rows / 32 if spec is QWEN_9B else 1
    check(spec, batch, projected.repeat(1, 64, 1), weights, configs=configs, looser=looser)


def test_heads_too_large_for_the_kernels_are_refused_by_name():
    config = backend_config(
        AttentionHeads(1, 1, 16, 1.0), torch.float32, state_spec=StateSpec(1, 1, 256, 64, 4)
    )
    with pytest.raises(ModelError, match="linear_key_head_dim is 256"):
        TritonBackend(config)
