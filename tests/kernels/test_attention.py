"""Both back ends' paged attention against the plain definition, in float32."""

import dataclasses

import numpy as np
import pytest
import torch

from lorakeet.kernels.kv_cache import BLOCK_SIZE, AttentionHeads, CacheSpec, first_visible_block
from lorakeet.kernels.pytorch.attention import PagedAttention
from lorakeet.kernels.triton.attention_decode import END, ROW, START, DecodeAttention
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import table_for
from tests.support.kernels import DEVICE, backend_config, ragged_batch

GPU = DEVICE.type == "cuda"
LENGTHS = (
    ([1, 1, 1, 1, 2, 70, 300], [0, 15, 700, 9000, 0, 33, 1000]) if GPU else ([1, 1, 2, 19], [0, 99, 0, 53])
)


def inputs(batch, spec, dtype):
    """The cache is NaN wherever no sequence has written, so that reading there shows."""
    heads, (table,) = spec.heads, batch.block_tables
    torch.manual_seed(heads.head_dim)
    cache = torch.full(spec.shape(2 * len(table.blocks)), torch.nan, dtype=dtype, device=DEVICE)
    kvs = []
    for index, (context_len, seq_len) in enumerate(zip(batch.context_lens, batch.seq_lens, strict=True)):
        kvs.append(
            torch.randn(seq_len, len(cache), heads.num_kv_heads, heads.head_dim).to(spec.dtype).to(cache)
        )
        first = first_visible_block(context_len, spec.window) * BLOCK_SIZE
        slots = torch.from_numpy(table.slots(index, np.arange(first, seq_len))).long()
        cache[:, slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = kvs[-1][first:]
    return (
        torch.randn(len(batch.token_ids), heads.num_heads, heads.head_dim).to(cache),
        cache.to(spec.dtype),
        kvs,
    )


def exact(batch, spec, queries, kvs, sinks):
    heads, outputs = spec.heads, []
    for q, kv in zip(queries.float().split(batch.query_lens.tolist()), kvs, strict=True):
        kv = kv.float().repeat_interleave(heads.num_heads // heads.num_kv_heads, dim=2)
        scores = torch.einsum("qhd,khd->hqk", q, kv[:, 0]) * heads.scale
        if heads.softcap:
            scores = (scores / heads.softcap).tanh() * heads.softcap
        keys = torch.arange(len(kv), device=DEVICE)
        distances = keys[-len(q) :, None] - keys
        hidden = (distances < 0) | (distances >= (spec.window or len(keys)))
        probs = (scores := scores.masked_fill(hidden, -torch.inf)).softmax(-1)
        if sinks is not None:
            probs *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
        outputs.append(torch.einsum("hqk,khd->qhd", probs, kv[:, -1, :, : heads.v_head_dim]))
    return torch.cat(outputs)


def errors(heads, dtype, window=0, hopper=True, num_sms=None, sinks=None, gated=False, cache_dtype=None):
    """Of the Triton kernels, and of the PyTorch back end."""
    batch, spec = ragged_batch(*LENGTHS, window=window), CacheSpec(heads, cache_dtype or dtype, window)
    queries, cache, kvs = inputs(batch, spec, dtype)
    gpu = Gpu.of(DEVICE, dtype)
    # In the interpreter, three SMs make decode split one sequence.
    configs = {name: config for name, config in gpu.configs.items() if hopper or "hopper" not in name}
    if hopper and num_sms:
        configs["prefill_hopper/64"] = configs.get("prefill_hopper/128")  # `lorakeet tune` may choose it.
    gpu = dataclasses.replace(gpu, num_sms=num_sms or max(gpu.num_sms, 3), configs=configs)
    ops = TritonBackend(backend_config(heads, dtype, window, cache_dtype=cache_dtype), gpu).prepare(batch)
    q, q_rope = (part.contiguous() for part in queries.tensor_split([heads.v_head_dim], dim=2))
    gates = torch.rand_like(q) if gated else torch.ones_like(q)
    triton = ops.attention_groups[0].forward(
        q,
        q_rope if heads.latent_dim else None,
        cache,
        ops.tables,
        sinks=sinks,
        gates=gates.clone() if gated else None,
    )
    pytorch = PagedAttention(batch, 0, spec, DEVICE).forward(queries, cache, sinks) * gates
    wanted = exact(batch, spec, queries, kvs, sinks) * gates
    return [(out - wanted).abs().nan_to_num(torch.inf).max().item() for out in (triton, pytorch)]


@pytest.mark.parametrize("size", [13, 32, 64, 80, 96, 128, 256, 512, 576])
def test_any_head_size_is_right_in_float16(size, record_property):
    kv = 2 if GPU and size < 576 else 1
    heads = AttentionHeads(3 * kv if GPU else 2, kv, size, size**-0.5, latent_dim=512 * (size == 576))
    triton, pytorch = errors(heads, torch.float16)
    record_property("largest error", triton)
    # Outputs reach 4, where neighbouring float16 numbers are 0.002 apart.
    assert max(triton, pytorch) < 2e-3


@pytest.mark.parametrize(("window", "softcap"), [(0, 0), (40, 0), (7, 1.5)])
def test_windows_softcaps_and_shared_heads_are_right_in_float32(window, softcap):
    assert max(errors(AttentionHeads(6, 2, 24, 0.3, float(softcap)), torch.float32, window)) < 1e-5


@pytest.mark.parametrize(
    "size", [80, 576, *(pytest.param(size, marks=pytest.mark.gpu) for size in (40, 64, 96, 128, 256, 512))]
)
def test_an_fp8_cache_adds_no_error_to_its_own_rounding(size):
    heads = AttentionHeads(2, 1, size, size**-0.5, latent_dim=512 * (size == 576))
    assert max(errors(heads, torch.float16, cache_dtype=torch.float8_e4m3fn)) < 2e-3


def test_more_heads_than_a_tile_holds_can_share_one_kv_head():
    assert max(errors(AttentionHeads(36, 2, 16, 0.3), torch.float32)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize(
    ("num_heads", "size", "window", "softcap"),
    [(14, 128, 0, 0), (2, 64, 50, 0), (2, 256, 7, 1.5), (8, 96, 500, 0)],
)
def test_both_prefill_kernels_are_right_with_many_tiles_for_each_sm(num_heads, size, window, softcap, hopper):
    heads = AttentionHeads(num_heads, 2, size, size**-0.5, float(softcap))
    assert max(errors(heads, torch.float16, window, hopper, num_sms=3)) < 2e-3


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize(("num_heads", "size", "window"), [(16, 64, 128), (8, 256, 0)])
def test_both_prefill_kernels_are_right_with_sinks_and_gates(num_heads, size, window, hopper):
    heads, sinks = (
        AttentionHeads(num_heads, 2, size, size**-0.5),
        torch.linspace(-3, 9, num_heads, device=DEVICE),
    )
    assert errors(heads, torch.float16, window, hopper, num_sms=3, sinks=sinks, gated=True)[0] < 3e-3


@pytest.mark.parametrize("seed", range(20))
def test_decode_splits_cover_each_sequence_once_and_fit_a_graphs_table(seed):
    rng = np.random.default_rng(seed)
    count, window = int(rng.choice([1, 3, 32, 70, 256])), int(rng.choice([0, 0, 1000]))
    context_lens = rng.lognormal(rng.uniform(3, 8), rng.uniform(0, 2), count).clip(0, 100_000).astype(int)
    batch = ragged_batch([1] * count, context_lens, window=window)
    spec = CacheSpec(AttentionHeads(32, 8, 128, 1.0), torch.bfloat16, window)
    decode = DecodeAttention(Gpu(90, 132, table_for(90)), spec, torch.bfloat16, count, torch.device("meta"))
    splits = decode.plan(batch, batch.block_tables[0].offsets)
    assert len(splits) <= decode.max_splits(count)
    for row, seq_len in enumerate(batch.seq_lens):
        starts, ends = splits[splits[:, ROW.value] == row][:, [START.value, END.value]].T.tolist()
        assert [*starts, seq_len] == [max(seq_len - window, 0) if window else 0, *ends]
        assert all(start < end for start, end in zip(starts, ends, strict=True))
