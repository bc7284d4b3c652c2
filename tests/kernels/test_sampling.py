"""Both back ends sample from the distribution that was asked for, with every setting."""

import numpy as np
import pytest
import torch

from lorakeet.kernels.kv_cache import AttentionHeads
from lorakeet.kernels.pytorch.backend import TorchBackend
from lorakeet.kernels.sampling import (
    IN_OUTPUT,
    IN_PROMPT,
    INVALID_TOKEN,
    SAMPLING_ROW,
    SamplingMetadata,
    SamplingRow,
)
from lorakeet.kernels.triton.backend import TritonBackend
from tests.support.kernels import DEVICE, backend_config

GPU = DEVICE.type == "cuda"
PROBS = torch.tensor([0.05, 0.4, 0.0, 0.1, 0.3, 0.15])
VOCAB = 152_064 if GPU else 9_001

pytestmark = pytest.mark.parametrize("backend", [TorchBackend, TritonBackend])


def sample(backend, logits, rows, counts=None, biases=None, allowed=None):
    config = backend_config(AttentionHeads(1, 1, 16, 1.0), torch.float32, max_num_seqs=len(logits))
    biases, words = biases or {}, -(-logits.shape[1] // 32)
    bits = (
        np.zeros((0, 32 * words), bool)
        if allowed is None
        else np.pad(allowed, [(0, 0), (0, -logits.shape[1] % 32)])
    )
    metadata = SamplingMetadata(
        rows=np.array(rows, SAMPLING_ROW),
        bias_token_ids=np.array(list(biases), np.int32),
        bias_values=np.array(list(biases.values()), np.float32),
        bitmasks=np.packbits(bits, axis=1, bitorder="little").view(np.int32).reshape(-1, words),
    )
    counts = torch.zeros(1, logits.shape[1], dtype=torch.int32, device=DEVICE) if counts is None else counts
    return backend(config).sample(logits.to(DEVICE), metadata, counts).cpu()


def seeded(count, **settings):
    return [SamplingRow(seed=7919 * index, **{"temperature": 1.0} | settings) for index in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0.5}, PROBS**2),
        ({"top_p": 0.75}, PROBS * (PROBS >= 0.15)),
        ({"min_p": 0.5}, PROBS * (PROBS >= 0.2)),
        ({"top_k": 4}, PROBS * (PROBS >= 0.1)),
        # Of the top three, the first two weigh 0.82.
        ({"top_k": 3, "top_p": 0.8}, PROBS * (PROBS >= 0.3)),
    ],
)
def test_samples_follow_the_distribution(backend, settings, weights):
    count = 40 if backend is TritonBackend and not GPU else 3000
    found = sample(backend, PROBS.log().repeat(count, 1), seeded(count, **settings)).bincount(
        minlength=len(PROBS)
    )
    wanted = weights / weights.sum()
    assert ((found - count * wanted).abs() <= 3.5 * (count * wanted * (1 - wanted)).sqrt()).all()


@pytest.mark.parametrize("top_k", [1, 20, 50, 3000])
@pytest.mark.parametrize("layout", ["spread", "clustered", "tied"])
def test_top_k_keeps_the_kth_token_and_its_ties_and_nothing_below(backend, top_k, layout):
    """With the same seed, top-k must sample what a row with only those tokens samples."""
    torch.manual_seed(top_k)
    logits = torch.randn(VOCAB)
    logits = {"spread": logits, "clustered": logits.sort().values, "tied": (logits * 8).round()}[layout]
    kept = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    count = 200 if GPU else 2
    found = sample(backend, logits.repeat(count, 1), seeded(count, temperature=1e3, top_k=top_k))
    assert found.tolist() == sample(backend, kept.repeat(count, 1), seeded(count, temperature=1e3)).tolist()
    assert kept[found].isfinite().all()


def test_greedy_rows_follow_their_own_penalties_biases_and_bitmask(backend):
    torch.manual_seed(0)
    logits = (torch.randn(VOCAB) * 3).half().repeat(6, 1)
    best = logits[0].float().topk(300).indices
    generated, in_prompt = torch.zeros(VOCAB, dtype=torch.int32), torch.zeros(VOCAB, dtype=torch.bool)
    generated[best[:4]], in_prompt[best[2:9]] = torch.tensor([9, 1, 2, 1], dtype=torch.int32), True
    counts = (generated * IN_OUTPUT + in_prompt * IN_PROMPT).int().repeat(4, 1).to(DEVICE)
    biases, allowed = dict.fromkeys(best.tolist(), -9.0) | {VOCAB - 1: 30.0}, torch.rand(1, VOCAB) < 0.001
    rows = [
        SamplingRow(),
        SamplingRow(repetition_penalty=2, counts_row=2),
        SamplingRow(presence_penalty=-5, frequency_penalty=1.5, counts_row=0),
        SamplingRow(bias_end=300),
        SamplingRow(bias_start=299, bias_end=301),
        SamplingRow(bitmask_row=0),
    ]
    wanted = logits.float()
    wanted[1] = torch.where(in_prompt | (generated > 0), wanted[1] / 2, wanted[1])
    wanted[2] -= -5 * (generated > 0) + 1.5 * generated
    wanted[3, best] -= 9
    wanted[4, -1] += 30
    wanted[5].masked_fill_(~allowed[0], -torch.inf)
    before = counts.clone()
    tokens = sample(backend, logits, rows, counts, biases, allowed.numpy())
    assert tokens.tolist() == wanted.argmax(1).tolist()
    assert len(set(tokens.tolist())) == 6
    assert (counts - before).nonzero().tolist() == [[0, tokens[2]], [2, tokens[1]]]
    assert (counts - before).sum() == 2 * IN_OUTPUT


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_what_a_grammar_allows_outranks_what_it_forbids_even_when_banned(backend, temperature):
    row = SamplingRow(temperature=temperature, top_k=2, top_p=0.5, bitmask_row=0, bias_end=1)
    assert sample(
        backend, torch.zeros(1, 5), [row], None, {3: -np.inf}, np.arange(5)[None] == 3
    ).tolist() == [3]


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_numbers_are_reported_for_their_own_row(backend, temperature):
    logits = torch.tensor([[0, torch.nan, 1], [-torch.inf] * 3, [0, torch.inf, 1], [0, 99, -torch.inf]])
    nan, banned, infinite, plain = sample(
        backend, logits, seeded(4, temperature=temperature, top_p=0.5)
    ).tolist()
    assert (nan, infinite, plain) == (INVALID_TOKEN, INVALID_TOKEN, 1)
    assert banned in (0, 1, 2)
