"""However requests are cut up, interrupted or served from the prefix cache, the answers stay the same."""

import random

import pytest

from lorakeet.engine.messages import Abort, AdapterRef, SchedulerStats, StepStats, Token
from tests.support import tiny
from tests.support.engine import answers, drain, errors, generate, mixed, prompt, request, running
from tests.support.families import FAMILIES

BLOCK_BYTES = 2 * 2 * 2 * 16 * 12 * 4


def last_gauges(events):
    return [event for event in events if isinstance(event, SchedulerStats)][-1]


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_full_cache_preempts_and_changes_no_answer(tiny_model, tiny_adapters, ahead, prefix_cache):
    requests = mixed([None, *tiny_adapters.values()], (30, 14, 9, 31), max_tokens=50)
    with running(tiny_model, kv_cache_bytes=8 * BLOCK_BYTES, prefix_cache=prefix_cache) as engine:
        engine.step_loop.overlap = ahead
        for one in requests:
            engine.send(one)
        events = drain(engine)
    assert last_gauges(events).preemptions > 1
    assert last_gauges(events).kv_usage == 0
    assert [len(answer.tokens) for answer in answers(requests, events)] == [50] * 4
    tiny.assert_matches(answers(requests, events), tiny_model)


@pytest.mark.parametrize("seed", range(4))
def test_random_arrivals_and_aborts_change_no_other_answer_and_leak_nothing(tiny_model, tiny_adapters, seed):
    choose, folders = random.Random(seed), [None, *tiny_adapters.values()]
    requests = [
        request(
            prompt(80, choose.randrange(2))[: choose.randint(1, 80)],
            choose.choice(folders),
            max_tokens=choose.randint(1, 30),
            temperature=1.0,
            presence_penalty=choose.choice([0.0, 1.0]),
            seed=number,
        )
        for number in range(24)
    ]
    with running(tiny_model, prefix_cache=False) as engine:
        alone = [generate(engine, [one])[0].tokens for one in requests]
    tight = {
        "kv_cache_bytes": 12 * BLOCK_BYTES,
        "max_num_batched_tokens": 40,
        "adapter_device_bytes": 260_000,
    }
    with running(tiny_model, max_num_seqs=5, **tight) as engine:
        engine.step_loop.overlap = True
        events, aborted = [], set()
        for number, one in enumerate(requests):
            engine.send(one)
            for _ in range(choose.randrange(4)):
                events += engine.step()
            if choose.random() < 0.3:
                aborted.add(gone := choose.choice(requests[: number + 1]).id)
                engine.send(Abort(gone))
        events += drain(engine)
    for answer, wanted in zip(answers(requests, events), alone, strict=True):
        assert answer.failure is None
        assert answer.tokens == (wanted[: len(answer.tokens)] if answer.request.id in aborted else wanted)
    left = last_gauges(events)
    assert (left.running, left.waiting, left.kv_usage, left.waiting_adapters) == (0, 0, 0, [])


def test_a_long_prompt_goes_in_chunks_while_others_decode(tiny_model):
    with running(tiny_model, max_num_batched_tokens=32) as engine:
        engine.send(short := request([5], max_tokens=100))
        engine.step()
        engine.send(long := request(prompt(310), max_tokens=1))
        order = [event.id for event in drain(engine) if isinstance(event, Token)]
    assert order[: order.index(long.id)] == [short.id] * 10


def test_a_prefix_is_shared_only_within_one_revision_and_salt(tiny_model, tiny_adapters):
    def ask(revision=None, folder=None, salt=None):
        one = request(prompt(70), cache_salt=salt, logprobs=5, max_tokens=2)
        one.adapter = revision and AdapterRef(revision, str(tiny_adapters[folder]))
        (answer,) = generate(engine, [one])
        assert errors(answer, tiny.reference_for(answer, tiny_model)).max() < 1e-3
        return answer.started.cached_tokens

    with running(tiny_model) as engine:
        cases = [(), (None, None, "salt"), ("one", "small"), ("two", "large"), ("one", "small", "salt")]
        assert [ask(*case) for case in cases] == [0] * 5
        assert [ask(*case) for case in cases] == [64] * 5


@pytest.mark.parametrize("ahead", [False, True])
def test_a_sequence_that_outgrows_longropes_short_frequencies_takes_the_long_ones(tmp_path, ahead):
    kind, config = FAMILIES["phi-3"]
    model = tiny.save_model(tmp_path, kind, **config)
    with running(model) as engine:
        engine.step_loop.overlap = ahead
        (answer,) = generate(engine, [request(tokens := prompt(61), max_tokens=8, logprobs=0)])
    for token, scores in zip(answer.tokens, answer.logprobs, strict=True):
        assert scores.chosen == pytest.approx(
            tiny.reference_logprobs(model, None, tokens)[-1, token].item(), abs=1e-3
        )
        tokens.append(token)
    assert len(tokens) == 69


def test_steps_say_whether_they_held_an_adapter(tiny_model, tiny_adapters):
    with running(tiny_model) as engine:
        for adapter in None, tiny_adapters["small"]:
            engine.send(request(prompt(9), adapter, max_tokens=2))
            steps = [(event.phase, event.lora) for event in drain(engine) if isinstance(event, StepStats)]
            assert steps == [("prefill", bool(adapter)), ("decode", bool(adapter))]


@pytest.mark.parametrize(
    ("tokens", "sampling", "reason"),
    [
        ([], {}, "empty"),
        ([5] * 512, {}, "512 tokens"),
        ([259], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([5], {"logit_bias": {259: 1.0}}, "outside the vocabulary"),
        ([5], {"temperature": float("nan")}, "not a finite number"),
        ([5], {"max_tokens": 0}, "at least 1"),
        ([5], {"grammar": "start: ("}, "grammar"),
    ],
)
def test_a_bad_request_fails_alone(tiny_model, tokens, sampling, reason):
    with running(tiny_model) as engine:
        bad, good = generate(engine, [request(tokens, **sampling), *mixed([None])])
    assert reason in bad.failure.message
    tiny.assert_matches([good], tiny_model)
