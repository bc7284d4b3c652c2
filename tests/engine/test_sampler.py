"""Penalties, biases and limits, against their definitions applied to transformers' logits."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import generate, prompt, request, running


@pytest.fixture(scope="module")
def engine(tiny_model):
    with running(tiny_model) as engine:
        engine.step_loop.overlap = True
        yield engine


def test_greedy_tokens_follow_every_penalty_and_bias_at_once(engine, tiny_model):
    asked = {"presence_penalty": -0.6, "frequency_penalty": 0.25, "repetition_penalty": 1.3}
    (answer,) = generate(engine, [request(prompt(40), max_tokens=60, logit_bias={7: 2.0, 9: -5.0}, **asked)])
    tokens = torch.tensor(answer.request.prompt + answer.tokens)
    with torch.no_grad():
        rows = tiny.load_base(tiny_model)(tokens[None].to(tiny.DEVICE)).logits[0].cpu()
    for length in range(40, 100):
        logits, counts = rows[length - 1], tokens[40:length].bincount(minlength=259)
        seen = tokens[:length].unique()
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        logits -= -0.6 * (counts > 0) + 0.25 * counts
        logits[[7, 9]] += torch.tensor([2.0, -5.0])
        assert logits.argmax() == tokens[length]


def test_top_k_keeps_just_the_likeliest_of_each_row(engine):
    limits = [1, 3, 0]
    requests = [request([5], max_tokens=80, temperature=9.0, top_k=k, logprobs=3, seed=0) for k in limits]
    places = [
        {
            next((place for place, (top, _) in enumerate(scores.top) if top == token), 3)
            for token, scores in zip(answer.tokens, answer.logprobs, strict=True)
        }
        for answer in generate(engine, requests)
    ]
    assert places[:2] == [{0}, {0, 1, 2}]
    assert 3 in places[2]


def test_a_stop_token_waits_for_min_tokens(engine):
    asked = {"stop_token_ids": (7,), "logit_bias": {7: 100.0}}
    at_once, later = generate(engine, [request([5], **asked), request([5], min_tokens=4, **asked)])
    assert (at_once.tokens, at_once.finish) == ([7], "stop")
    assert (later.tokens.index(7), later.finish) == (4, "stop")
