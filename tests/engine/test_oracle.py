"""The engine's log-probabilities against those of transformers with PEFT."""

import pytest

from tests.support import tiny
from tests.support.engine import TRITON, generate, mixed, running


def folders(adapters):
    return [None, *adapters.values(), adapters["small"]]


@pytest.mark.parametrize("config", [{}, TRITON], ids=["torch", "triton"])
def test_a_mixed_batch_matches_peft_request_by_request(tiny_model, tiny_adapters, config):
    with running(tiny_model, max_num_batched_tokens=48, **config) as engine:
        answers = generate(engine, mixed(folders(tiny_adapters), (20, 5, 35, 1, 9), max_tokens=3))
    tiny.assert_matches(answers, tiny_model)


def test_running_one_step_ahead_changes_no_answer(tiny_model, tiny_adapters):
    with running(tiny_model, max_num_batched_tokens=32) as engine:
        engine.step_loop.overlap = True
        tiny.assert_matches(generate(engine, mixed(folders(tiny_adapters), max_tokens=20)), tiny_model)
