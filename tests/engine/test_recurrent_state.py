"""The recurrent state of Gated DeltaNet: its snapshots in the simulation, and its values against PEFT."""

import itertools

import pytest
import torch

from lorakeet.engine.kv_budget import divide_states
from lorakeet.engine.messages import SchedulerStats
from lorakeet.engine.sequence import SequenceStatus
from tests.support import tiny
from tests.support.engine import TRITON, answers, cache_tensors, errors, generate, prompt, request, running
from tests.support.families import FAMILIES
from tests.support.simulation import Simulation

THINK = [5, 6, 5, 6]
"""What a template puts at the end of a prompt, and leaves out of the next turn's."""


def simulation(state_slots=40, **settings):
    return Simulation({0: 400}, state_slots=state_slots, max_num_seqs=8, check_reads=True, **settings)


def answered(simulated, tokens, max_tokens=1):
    sequence = simulated.add(tokens, max_tokens)
    simulated.drain()
    return sequence


@pytest.mark.parametrize("length", [96, 97, 99, 104, 111])
@pytest.mark.parametrize("chunk", [16, 50, 8192])
def test_a_second_turn_does_not_prefill_the_first_again_though_the_template_drops_its_thinking(length, chunk):
    simulated, first_turn = simulation(max_num_batched_tokens=chunk), prompt(length - len(THINK))
    answered(simulated, first_turn + THINK, max_tokens=70)
    assert length - 24 < answered(simulated, first_turn + prompt(30, 1)).num_cached_tokens <= len(first_turn)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_second_turn_that_keeps_the_answer_does_not_prefill_that_either(overlap):
    simulated = simulation(state_slots=9, overlap=overlap)
    first = answered(simulated, prompt(50), max_tokens=200)
    assert answered(simulated, first.token_ids + prompt(30, 1)).num_cached_tokens == 240
    assert answered(simulated, prompt(50)).num_cached_tokens == 32, "the answer evicted the prompt's snapshot"


def test_a_snapshot_takes_no_step_of_its_own():
    simulated = simulation(overlap=False)
    assert simulated.steps_to_first_token(simulated.add(prompt(300))) == 1


def test_the_choices_of_one_request_prefill_its_prompt_once():
    simulated = simulation(max_num_batched_tokens=128)
    choices = [simulated.add(prompt(300), max_tokens=3) for _ in range(6)]
    simulated.drain()
    assert [choice.num_cached_tokens for choice in choices] == [0] + [288] * 5


def test_a_prompt_does_not_wait_for_another_flows_snapshot():
    simulated = simulation(overlap=False)
    assert simulated.steps_to_first_token(*(simulated.add(prompt(300), flow=flow) for flow in "ab")) == 1


def test_a_system_prompt_is_cached_once_two_requests_have_shared_it():
    simulated = simulation()
    sequences = [simulated.add(prompt(200) + prompt(60, seed)) for seed in range(1, 6)]
    simulated.drain()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 0, 192, 192, 192]


@pytest.mark.parametrize(
    ("memory", "required", "prefix_cache", "expected"),
    [
        (10_000, 0, True, (816, 256)),
        (10_000, 0, False, (256, 256)),
        (160, 0, True, (80, 70)),
        (160, 0, False, (80, 80)),
        (160, 150, True, (10, 8)),
        (3, 0, True, (2, 1)),
    ],
)
def test_states_get_half_of_the_cache_at_most_and_limit_the_batch(memory, required, prefix_cache, expected):
    settings = {"required_kv_bytes": required, "max_num_seqs": 256, "prefix_cache": prefix_cache}
    assert divide_states(1, memory, **settings) == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("qwen3.5"), "qwen3_5_text", **FAMILIES["qwen3.5"][1])


def assert_exact(found, model):
    for answer in found:
        assert errors(answer, tiny.reference_for(answer, model)).max() < 1e-3


ON_GPU = pytest.param(TRITON, marks=pytest.mark.gpu)


@pytest.mark.parametrize("backend", [{}, ON_GPU], ids=["cpu", "gpu"])
def test_answers_from_snapshots_match_peft(model, tmp_path, backend):
    def ask(tokens, adapter=None, max_tokens=3):
        return request(tokens, adapter, max_tokens=max_tokens, logprobs=5)

    adapter, first_turn = tiny.save_adapter(tmp_path, model), prompt(90)
    with running(model, max_num_batched_tokens=50, **backend) as engine:
        engine.step_loop.overlap = True
        for tensor in cache_tensors(engine):
            tensor.fill_(torch.nan)
        first = generate(engine, [ask(first_turn + THINK, adapter, 25), ask(first_turn + THINK, adapter)])
        kept = first_turn + THINK + first[0].tokens
        second = generate(engine, [ask(first_turn + prompt(9), adapter), ask(kept, adapter), ask(kept)])
    assert [answer.started.cached_tokens for answer in first + second] == [0, 80, 80, 112, 0]
    assert_exact(first + second, model)


@pytest.mark.parametrize("backend", [{}, ON_GPU], ids=["cpu", "gpu"])
def test_preempted_and_paused_sequences_keep_their_answers_within_the_caches_budget(model, backend):
    requests = [request(prompt(45 + seed, seed), max_tokens=60, logprobs=5) for seed in range(4)]
    with running(model, kv_cache_bytes=(budget := 300_000), max_num_batched_tokens=64, **backend) as engine:
        engine.step_loop.overlap, scheduler, events = True, engine._scheduler, []
        assert sum(tensor.nbytes for tensor in cache_tensors(engine)) == engine.info.kv_cache_bytes <= budget
        for one in requests:
            engine.send(one)
        for step in itertools.takewhile(lambda _: engine.busy, range(1000)):
            events += engine.step()
            for sequence in scheduler.running:
                if sequence.status is SequenceStatus.PAUSED:
                    scheduler.resume(sequence)
            # As a late bitmask does: after the forward pass, and before its token is sampled.
            if step % 5 in (0, 2) and (in_flight := engine.step_loop._in_flight):
                for sequence in in_flight.sequences[::2]:
                    if sequence.status is SequenceStatus.RUNNING:
                        scheduler.pause(sequence)
    assert [event for event in events if isinstance(event, SchedulerStats)][-1].preemptions > 0
    assert [len(answer.tokens) for answer in answers(requests, events)] == [60] * 4
    assert_exact(answers(requests, events), model)
