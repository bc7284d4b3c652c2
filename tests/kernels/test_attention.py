"""Both back ends' paged attention against the plain definition, in float32."""

import dataclasses

import pytest
import torch

from lorakeet.kernels.backend import Heads
from lorakeet.kernels.batch import PAGE
from lorakeet.kernels.pytorch.attention import PagedAttention
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.card import Card
from tests.support.kernels import DEVICE, capacity, ragged_batch

GPU = DEVICE.type == "cuda"
BATCH = (
    ragged_batch([1, 1, 1, 1, 2, 70, 300], [0, 15, 700, 9000, 0, 33, 1000])
    if GPU
    else ragged_batch([1, 1, 2, 19], [0, 99, 0, 53])
)


def case(heads, dtype):
    """What no sequence holds is NaN, so that reading it shows."""
    torch.manual_seed(heads.size)
    cache = torch.full(heads.cache_shape(2 * len(BATCH.pages)), torch.nan, dtype=dtype, device=DEVICE)
    held = []
    for first, length in zip(BATCH.first_pages, BATCH.lengths, strict=True):
        positions = torch.arange(length)
        pages = torch.from_numpy(BATCH.pages)[first + positions // PAGE].long()
        held.append(torch.randn(length, len(cache), heads.kv, heads.size).to(cache))
        cache[:, pages, :, positions % PAGE] = held[-1]
    return torch.randn(len(BATCH.tokens), heads.queries, heads.size).to(cache), cache, held


def exact(heads, queries, held, window):
    answers = []
    for own, both in zip(queries.float().split(BATCH.counts.tolist()), held, strict=True):
        both = both.float().repeat_interleave(heads.queries // heads.kv, dim=2)
        scores = torch.einsum("qhd,khd->hqk", own, both[:, 0]) * heads.scale
        if heads.cap:
            scores = (scores / heads.cap).tanh() * heads.cap
        keys = torch.arange(len(both), device=DEVICE)
        ages = keys[-len(own) :, None] - keys
        weights = scores.masked_fill((ages < 0) | (ages >= (window or len(keys))), -torch.inf).softmax(-1)
        answers.append(torch.einsum("hqk,khd->qhd", weights, both[:, -1, :, : heads.value_size]))
    return torch.cat(answers)


def errors(heads, dtype, window=0):
    queries, cache, held = case(heads, dtype)
    # The interpreter's card is given room for several pieces of one sequence.
    card = Card.of(DEVICE, dtype) if GPU else dataclasses.replace(Card.of(DEVICE, dtype), multiprocessors=3)
    step = TritonBackend(capacity(heads, dtype, [window]), card).begin(BATCH)
    main, tails = (part.contiguous() for part in queries.tensor_split([heads.value_size], dim=2))
    ours = step.attention.attend(main, tails if heads.latent else None, cache, window, step.tables)
    twin = PagedAttention(BATCH, heads, window, DEVICE).attend(queries, cache)
    wanted = exact(heads, queries, held, window)
    return [(answer - wanted).abs().max().item() for answer in (ours, twin)]


@pytest.mark.parametrize("size", [13, 32, 64, 80, 96, 128, 256, 576])
def test_any_head_size_is_right_in_float16(size, record_property):
    kv = 2 if GPU and size < 576 else 1
    heads = Heads(3 * kv if GPU else 2, kv, size, size**-0.5, latent=512 * (size == 576))
    ours, twin = errors(heads, torch.float16)
    record_property("largest error", ours)
    # Answers reach 4, where neighbouring float16 numbers are 0.002 apart.
    assert max(ours, twin) < 2e-3


@pytest.mark.parametrize(("window", "cap"), [(0, 0), (40, 0), (7, 1.5)])
def test_windows_caps_and_shared_heads_are_right_in_float32(window, cap):
    assert max(errors(Heads(6, 2, 24, 0.3, float(cap)), torch.float32, window)) < 1e-5


def test_more_heads_than_a_tile_holds_can_share_one_kv_head():
    assert max(errors(Heads(36, 2, 16, 0.3), torch.float32)) < 1e-5
