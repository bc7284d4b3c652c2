"""Penalties, biases and limits, against their definitions applied to transformers' logits."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from lorakeet.engine.messages import SchedulerStats
from tests.support import tiny
from tests.support.engine import TRITON, answers, drain, generate, mixed, prompt, request, running, scored

PENALTIES = {"presence_penalty": -0.6, "frequency_penalty": 0.25, "repetition_penalty": 1.3}
ADDED_VOCAB_SIZE = 300


@pytest.fixture(scope="module")
def engine(tiny_model):
    with running(tiny_model) as engine:
        engine.step_loop.overlap = True
        yield engine


def assert_penalized(answer, model_folder):
    sampling, num_prompt_tokens = answer.request.sampling, len(answer.request.prompt)
    tokens = torch.tensor(answer.request.prompt + answer.tokens)
    adapter = answer.request.adapter and answer.request.adapter.folder
    model = tiny.load_base(model_folder, vocab=adapter and ADDED_VOCAB_SIZE)
    with torch.no_grad():
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        rows = model(tokens[None].to(tiny.DEVICE)).logits[0].cpu()
    assert len(answer.tokens) == sampling.max_tokens
    for length in range(num_prompt_tokens, len(tokens)):
        logits, seen, penalty = rows[length - 1], tokens[:length].unique(), sampling.repetition_penalty
        counts = tokens[num_prompt_tokens:length].bincount(minlength=len(logits))
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        logits -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts
        logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        assert logits.max() - logits[tokens[length]] < 1e-4


def test_greedy_tokens_follow_every_penalty_and_bias_at_once(engine, tiny_model):
    asked = request(prompt(40), max_tokens=60, logit_bias={7: 2.0, 9: -5.0}, **PENALTIES)
    assert_penalized(*generate(engine, [asked]), tiny_model)


@pytest.mark.parametrize("overlap", [False, True])
def test_penalties_survive_preemption_reused_rows_and_a_wider_vocabulary(tiny_model, tmp_path, overlap):
    adapter = tiny.save_adapter(
        tmp_path, tiny_model, vocab=ADDED_VOCAB_SIZE, modules_to_save=["embed_tokens", "lm_head"]
    )
    early = [request(prompt(12, seed), max_tokens=70, **PENALTIES) for seed in range(4)]
    added = [299, 280, *prompt(9)]
    late = [request(added, adapter, max_tokens=40, logit_bias={290: 3.0}, **PENALTIES)]
    late += [request(prompt(5, seed), max_tokens=20, **PENALTIES) for seed in range(2)]
    late[1].flow, late[2].flow = "one", "two"
    with running(tiny_model, max_num_seqs=3, kv_cache_bytes=9 * 2 * 2 * 2 * 16 * 12 * 4) as engine:
        engine.step_loop.overlap, events = overlap, []
        for requests in early, late:
            for one in requests:
                engine.send(one)
            events += [event for _ in range(10) for event in engine.step()]
        events += drain(engine)
    assert [event for event in events if isinstance(event, SchedulerStats)][-1].preemptions > 2
    assert 290 in answers(late, events)[0].tokens
    for answer in answers(early + late, events):
        assert_penalized(answer, tiny_model)


@pytest.mark.parametrize("config", [{}, TRITON], ids=["torch", "triton"])
def test_nan_logits_fail_only_their_own_request(tiny_model, tiny_adapters, tmp_path, config):
    broken = shutil.copytree(tiny_adapters["small"], tmp_path / "overflows")
    weights = broken / "adapter_model.safetensors"
    save_file({name: tensor * 1e25 for name, tensor in load_file(weights).items()}, weights)
    bad = [request(prompt(30), broken), request(prompt(14), broken, temperature=1.0, **PENALTIES)]
    with running(tiny_model, prefix_cache=False, **config) as engine:
        engine.step_loop.overlap = True
        *failed, beside = generate(engine, [*bad, scored(prompt(5), tiny_adapters["small"], max_tokens=2)])
        in_the_same_blocks = generate(engine, mixed([None] * 4, (3, 5), max_tokens=2))
    for answer in failed:
        assert (answer.tokens, answer.failure.cause) == ([], "engine")
        assert "NaN" in answer.failure.message
    tiny.assert_matches([beside, *in_the_same_blocks], tiny_model)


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


def test_a_top_k_beyond_the_vocabulary_keeps_every_token(engine):
    requests = [request([5], max_tokens=20, temperature=9.0, top_k=k, seed=0) for k in (0, 259, 2**40)]
    unlimited, *beyond = (answer.tokens for answer in generate(engine, requests))
    assert beyond == [unlimited, unlimited]


def test_a_stop_token_waits_for_min_tokens(engine):
    asked = {"stop_token_ids": (7,), "logit_bias": {7: 100.0}}
    at_once, later = generate(engine, [request([5], **asked), request([5], min_tokens=4, **asked)])
    assert (at_once.tokens, at_once.finish) == ([7], "stop")
    assert (later.tokens.index(7), later.finish) == (4, "stop")


@pytest.mark.parametrize("config", [{}, TRITON], ids=["torch", "triton"])
def test_only_allowed_tokens_are_sampled_beside_a_free_request(tiny_model, config):
    limited = request([5], max_tokens=5, temperature=5.0, seed=1, allowed_token_ids=(31, 32, 258))
    with running(tiny_model, **config) as engine:
        found, free = generate(engine, [limited, scored([5], max_tokens=2)])
    assert len(set(found.tokens)) > 1 and set(found.tokens) <= {31, 32, 258}
    assert free.tokens[0] == tiny.reference_for(free, tiny_model)[0].argmax()


def test_a_bad_word_is_never_completed_though_its_tokens_stay_usable(engine):
    asked = {"max_tokens": 6, "logit_bias": {6: 99.0, 7: 80.0, 8: 60.0, 9: 40.0}}
    (found,) = generate(engine, [request([7, 7], bad_words=((6,), (7, 7, 7), (7, 7, 8), (9, 7)), **asked)])
    assert found.tokens == [7, 7, 9, 8, 7, 7]


@pytest.mark.parametrize(
    "asked", [{"allowed_token_ids": (259,)}, {"bad_words": ((1, -1),)}, {"bad_words": ((),)}]
)
def test_token_lists_are_checked(engine, asked):
    assert generate(engine, [request([5], **asked)])[0].failure.cause == "request"


def test_a_prompt_tokens_rank_is_its_place_in_the_vocabulary(engine, tiny_model):
    (answer,) = generate(engine, [scored(prompt(12))])
    order = tiny.reference_for(answer, tiny_model).argsort(descending=True).tolist()
    wanted = [order[position].index(token) + 1 for position, token in enumerate(answer.request.prompt[1:])]
    assert [score.rank for score in answer.started.prompt_logprobs] == wanted


@pytest.mark.parametrize("mode", ["raw_logits", "processed_logits", "processed_logprobs"])
def test_reported_values_follow_the_logprobs_mode(tiny_model, mode):
    settings = [
        ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
        (
            {"temperature": 0.0, "top_k": 2, "repetition_penalty": 1.5},
            [RepetitionPenaltyLogitsProcessor(1.5)],
        ),
        (
            {"temperature": 0.3, "top_k": 12, "top_p": 0.8},
            [TemperatureLogitsWarper(0.3), TopKLogitsWarper(12), TopPLogitsWarper(0.8)],
        ),
        ({"temperature": 1.0, "min_p": 0.5}, [MinPLogitsWarper(0.5)]),
    ]
    requests = [request(prompt(20), max_tokens=5, logprobs=20, seed=1, **asked) for asked, _ in settings]
    with running(tiny_model, logprobs_mode=mode) as engine:
        _, *found = generate(engine, [request([5]), *requests])
    for answer, (_, processors) in zip(found, settings, strict=True):
        tokens = torch.tensor([answer.request.prompt + answer.tokens], device=tiny.DEVICE)
        with torch.no_grad():
            logits = tiny.load_base(tiny_model)(tokens).logits
        for length, scores in enumerate(answer.logprobs, 20):
            wanted = logits[:, length - 1]
            for processor in processors if "processed" in mode else []:
                wanted = processor(tokens[:, :length], wanted)
            wanted = (wanted.log_softmax(-1) if "logprobs" in mode else wanted)[0].clamp(min=-9999)
            assert scores.chosen == pytest.approx(wanted[tokens[0, length]].item(), abs=1e-3)
            assert [value for _, value in scores.top] == pytest.approx(
                wanted.topk(20).values.tolist(), abs=1e-3
            )


def test_an_engines_seed_repeats_requests_that_have_none(tiny_model):
    def tokens(seed):
        with running(tiny_model, seed=seed) as engine:
            return [one.tokens for one in generate(engine, [request([5], temperature=1.0) for _ in range(2)])]

    first = tokens(3)
    assert first == tokens(3) != tokens(4)
    assert first[0] != first[1]
