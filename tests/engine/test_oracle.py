"""The engine's log-probabilities against those of transformers with PEFT."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import errors, generate, prompt, running, scored

TOLERANCE = 1e-3
TRITON = {"backend": "triton", "device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": "float32"}


def mixed_batch(adapters, lengths=(37, 5, 70, 1, 18), max_tokens=4):
    folders = [None, *adapters.values(), adapters["small"]]
    return [
        scored(prompt(length, seed), folder, max_tokens)
        for seed, (length, folder) in enumerate(zip(lengths, folders, strict=True))
    ]


def assert_matches(answers, model):
    for answer in answers:
        assert errors(answer, tiny.reference_for(answer, model)).max() < TOLERANCE
        if answer.request.adapter:
            assert errors(answer, tiny.reference_for(answer, model, with_adapter=False)).max() > 0.3


@pytest.mark.parametrize("config", [{}, TRITON], ids=["torch", "triton"])
def test_a_mixed_batch_matches_peft_request_by_request(tiny_model, tiny_adapters, config):
    with running(tiny_model, max_num_batched_tokens=48, **config) as engine:
        assert_matches(generate(engine, mixed_batch(tiny_adapters)), tiny_model)


def test_running_one_step_ahead_changes_no_answer(tiny_model, tiny_adapters):
    with running(tiny_model, max_num_batched_tokens=32) as engine:
        engine.stepper.runs_ahead = True
        assert_matches(generate(engine, mixed_batch(tiny_adapters, max_tokens=20)), tiny_model)
