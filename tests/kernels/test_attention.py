"""Both back ends' paged attention against the plain definition, in float32."""

import dataclasses

import pytest
import torch

from lorakeet.kernels.backend import AttentionHeads
from lorakeet.kernels.batch import BLOCK_SIZE
from lorakeet.kernels.pytorch.attention import PagedAttention
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from tests.support.kernels import DEVICE, capacity, ragged_batch

GPU = DEVICE.type == "cuda"
BATCH = (
    ragged_batch([1, 1, 1, 1, 2, 70, 300], [0, 15, 700, 9000, 0, 33, 1000])
    if GPU
    else ragged_batch([1, 1, 2, 19], [0, 99, 0, 53])
)


def case(heads, dtype):
    """What no sequence holds is NaN, so that reading it shows."""
    torch.manual_seed(heads.head_dim)
    cache = torch.full(heads.cache_shape(2 * len(BATCH.block_tables)), torch.nan, dtype=dtype, device=DEVICE)
    held = []
    for first, length in zip(BATCH.first_pages, BATCH.seq_lens, strict=True):
        positions = torch.arange(length)
        pages = torch.from_numpy(BATCH.block_tables)[first + positions // BLOCK_SIZE].long()
        held.append(torch.randn(length, len(cache), heads.num_kv_heads, heads.head_dim).to(cache))
        cache[:, pages, :, positions % BLOCK_SIZE] = held[-1]
    return torch.randn(len(BATCH.token_ids), heads.num_heads, heads.head_dim).to(cache), cache, held


def exact(heads, queries, held, window):
    answers = []
    for own, both in zip(queries.float().split(BATCH.query_lens.tolist()), held, strict=True):
        both = both.float().repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=2)
        scores = torch.einsum("qhd,khd->hqk", own, both[:, 0]) * heads.scale
        if heads.softcap:
            scores = (scores / heads.softcap).tanh() * heads.softcap
        keys = torch.arange(len(both), device=DEVICE)
        ages = keys[-len(own) :, None] - keys
        weights = scores.masked_fill((ages < 0) | (ages >= (window or len(keys))), -torch.inf).softmax(-1)
        answers.append(torch.einsum("hqk,khd->qhd", weights, both[:, -1, :, : heads.v_head_dim]))
    return torch.cat(answers)


def errors(heads, dtype, window=0):
    queries, cache, held = case(heads, dtype)
    # The interpreter's card is given room for several pieces of one sequence.
    gpu = Gpu.of(DEVICE, dtype) if GPU else dataclasses.replace(Gpu.of(DEVICE, dtype), num_sms=3)
    step = TritonBackend(capacity(heads, dtype, [window]), gpu).begin(BATCH)
    main, tails = (part.contiguous() for part in queries.tensor_split([heads.v_head_dim], dim=2))
    ours = step.attention.attend(main, tails if heads.latent_dim else None, cache, window, step.tables)
    twin = PagedAttention(BATCH, heads, window, DEVICE).attend(queries, cache)
    wanted = exact(heads, queries, held, window)
    return [(answer - wanted).abs().max().item() for answer in (ours, twin)]


@pytest.mark.parametrize("size", [13, 32, 64, 80, 96, 128, 256, 576])
def test_any_head_size_is_right_in_float16(size, record_property):
    kv = 2 if GPU and size < 576 else 1
    heads = AttentionHeads(3 * kv if GPU else 2, kv, size, size**-0.5, latent_dim=512 * (size == 576))
    ours, twin = errors(heads, torch.float16)
    record_property("largest error", ours)
    # Answers reach 4, where neighbouring float16 numbers are 0.002 apart.
    assert max(ours, twin) < 2e-3


@pytest.mark.parametrize(("window", "cap"), [(0, 0), (40, 0), (7, 1.5)])
def test_windows_caps_and_shared_heads_are_right_in_float32(window, cap):
    assert max(errors(AttentionHeads(6, 2, 24, 0.3, float(cap)), torch.float32, window)) < 1e-5


def test_more_heads_than_a_tile_holds_can_share_one_kv_head():
    assert max(errors(AttentionHeads(36, 2, 16, 0.3), torch.float32)) < 1e-5
