"""Both back ends draw from the distribution that was asked for."""

import pytest
import torch

from lorakeet.kernels.backend import AttentionHeads, SamplingMetadata
from lorakeet.kernels.pytorch.backend import TorchBackend
from lorakeet.kernels.triton.backend import TritonBackend
from tests.support.kernels import DEVICE, capacity

SHARES = torch.tensor([0.05, 0.4, 0.0, 0.1, 0.3, 0.15])


def sample(backend, logits, temperature=1.0, top_p=1.0, min_p=0.0):
    settings = [torch.full((len(logits),), value, device=DEVICE) for value in (temperature, top_p, min_p)]
    metadata = SamplingMetadata(*settings, torch.arange(len(logits), device=DEVICE) * 7919)
    return (
        backend(capacity(AttentionHeads(1, 1, 16, 1.0), torch.float32))
        .sample(logits.to(DEVICE), metadata)
        .cpu()
    )


@pytest.mark.parametrize("backend", [TorchBackend, TritonBackend])
@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0.5}, SHARES**2),
        ({"top_p": 0.75}, SHARES * (SHARES >= 0.15)),
        ({"min_p": 0.5}, SHARES * (SHARES >= 0.2)),
    ],
)
def test_draws_follow_the_distribution(backend, settings, weights):
    count = 40 if backend is TritonBackend and DEVICE.type == "cpu" else 3000
    found = sample(backend, SHARES.log().repeat(count, 1), **settings).bincount(minlength=len(SHARES))
    wanted = weights / weights.sum()
    assert ((found - count * wanted).abs() <= 3.5 * (count * wanted * (1 - wanted)).sqrt()).all()


@pytest.mark.parametrize("backend", [TorchBackend, TritonBackend])
def test_logits_that_are_no_numbers_still_give_a_token(backend):
    logits = torch.tensor([[torch.nan] * 3, [-torch.inf] * 3, [0, torch.inf, 1]])
    assert set(sample(backend, logits, top_p=0.5).tolist()) <= {0, 1, 2}
