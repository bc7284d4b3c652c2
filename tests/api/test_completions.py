import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion

from tests.api.script import GREETING
from tests.support import tiny

PROMPT = "The quick brown 🦊"
IDS = {"return_tokens_as_token_ids": True, "ignore_eos": True}
ASK_PARROT = {"model": "parrot", "prompt": "greet<|im_start|>", "max_tokens": 100}


def ids(choice):
    return [int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens]


def complete(server, model="base", prompt=PROMPT, extra=None, **options):
    return server.openai.completions.create(model=model, prompt=prompt, extra_body=extra, **options)


def test_requests_that_share_a_batch_each_match_peft(server, model, adapters, tokenizer):
    names = ["base", "small", "large"]
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(
            lambda name: complete(server, name, extra=IDS, temperature=0, logprobs=3, echo=True), names
        )
    scores = []
    for name, answer in zip(names, answers, strict=True):
        logprobs, tokens = answer.choices[0].logprobs, ids(answer.choices[0])
        prompt = tokenizer.encode(PROMPT)
        reference = tiny.reference_logprobs(model, adapters.get(name), tokens)
        assert answer.model == name
        assert tokens == prompt + reference[len(prompt) - 1 : -1].argmax(-1).tolist()
        assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
        expected = [reference[at, token].item() for at, token in enumerate(tokens[1:])]
        assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        best = reference[-2].topk(3)
        top = {f"token_id:{token}": value.item() for value, token in zip(*best, strict=True)}
        assert logprobs.top_logprobs[-1] == pytest.approx(top, abs=1e-3)
        scores.append(sum(expected[: len(prompt) - 1]))
    assert min(abs(scores[0] - scores[1]), abs(scores[1] - scores[2]), abs(scores[0] - scores[2])) > 0.1


def test_the_answer_has_openais_shape(server):
    body = {"model": "alias", "prompt": "Hi", "ignore_eos": True, "logprobs": 0}
    answer = Completion.model_validate_json(server.http.post("/v1/completions", json=body).text, strict=True)
    assert answer.id.startswith("cmpl-")
    assert (answer.model, answer.choices[0].finish_reason) == ("alias", "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (
        2,
        16,
        18,
    )
    assert len(answer.choices[0].logprobs.token_logprobs) == 16


def test_text_is_what_the_tokenizer_decodes_even_where_bytes_are_not_utf8(server, tokenizer):
    choice = complete(server, extra=IDS, max_tokens=300, seed=1, logprobs=0).choices[0]
    assert choice.text == tokenizer.decode(ids(choice), skip_special_tokens=True)
    assert "�" in choice.text


def test_a_stream_equals_the_whole_answer(server):
    options = {"prompt": ["é", "👋 hello"], "n": 2, "seed": 5, "max_tokens": 80, "logprobs": 2, "echo": True}
    whole = complete(server, **options)
    *chunks, last = complete(server, stream=True, stream_options={"include_usage": True}, **options)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens
        assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (12, whole.usage.total_tokens)


def test_a_raw_stream_can_carry_usage_in_every_chunk_and_ends_with_done(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    response = server.http.post(
        "/v1/completions", json=ASK_PARROT | {"stream": True, "stream_options": options}
    )
    *lines, done, end = response.text.split("\n\n")
    counts = [json.loads(line.removeprefix("data: "))["usage"]["completion_tokens"] for line in lines]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, end) == ("data: [DONE]", "")
    assert counts == sorted(counts)
    assert counts[-1] == len(GREETING.encode()) + 1


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, GREETING),
        ({"stop": "END"}, "Hi 👩‍🚀! 你好, мир. "),
        ({"stop": ["bye", "好, м", ""]}, "Hi 👩‍🚀! 你"),
        ({"stop": ["ENDLESS", "bye!"]}, GREETING),
        ({"stop": "🚀", "extra": {"include_stop_str_in_output": True}}, "Hi 👩‍🚀"),
        ({"stop": " ", "extra": {"min_tokens": 3}}, "Hi 👩‍🚀!"),
    ],
)
def test_stop_strings_hold_across_tokens(server, options, text):
    whole = complete(server, **ASK_PARROT, **options).choices[0]
    parts = [chunk.choices[0].text for chunk in complete(server, **ASK_PARROT, **options, stream=True)]
    assert (whole.text, whole.finish_reason) == (text, "stop")
    assert "".join(parts) == text


def test_stop_tokens_end_the_answer_unless_they_are_ignored(server, tokenizer):
    stopped = complete(server, **ASK_PARROT, extra={"stop_token_ids": tokenizer.encode("!")}).choices[0]
    endless = complete(server, **ASK_PARROT, extra={"ignore_eos": True, "skip_special_tokens": False})
    assert (stopped.text, stopped.finish_reason) == ("Hi 👩‍🚀", "stop")
    assert endless.choices[0].text.startswith(GREETING + "<|im_end|>")
    assert endless.usage.completion_tokens == 100


def test_a_seed_repeats_an_answer_and_its_choices_differ(server):
    first, again, other = ([c.text for c in complete(server, n=3, seed=seed).choices] for seed in (7, 7, 8))
    assert first == again
    assert len({*first, *other}) == 6


def test_every_form_of_prompt_gives_the_same_answer(server, tokenizer):
    tokens = tokenizer.encode(PROMPT)
    forms = [PROMPT, [PROMPT], tokens, [tokens]]
    texts = {complete(server, prompt=form, temperature=0, echo=True).choices[0].text for form in forms}
    assert [text.startswith(PROMPT) for text in texts] == [True]


def test_a_prompt_can_be_scored_with_no_new_token(server):
    answer = complete(server, prompt="aé b", echo=True, max_tokens=0, logprobs=1)
    logprobs = answer.choices[0].logprobs
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("aé b", 0)
    assert logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", " ", "b"]
    assert logprobs.text_offset == [0, 1, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1e-30},
        {"top_p": 0},
        {"top_p": 1e-30},
        {"extra": {"top_k": 1}},
        {"extra": {"min_p": 1}},
    ],
)
def test_the_narrowest_sampling_is_greedy(server, options):
    assert complete(server, **options).choices[0].text == complete(server, temperature=0).choices[0].text


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"extra": {"repetition_penalty": 50}}]
)
def test_a_bias_forces_a_token_and_a_penalty_breaks_the_run(server, tokenizer, penalty):
    (x,) = tokenizer.encode("x")
    assert complete(server, logit_bias={x: 100}).choices[0].text == "x" * 16
    plain, penalised = (
        complete(server, temperature=0, max_tokens=60, logit_bias={x: 4}, **each).choices[0].text
        for each in ({}, penalty)
    )
    assert penalised.count("x") < plain.count("x")


def test_usage_counts_cached_tokens_for_the_same_adapter_and_salt_alone(server):
    def cached(name, salt):
        usage = complete(server, name, "shared " * 30, {"cache_salt": salt}, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    assert cached("small", "a") == 0
    assert cached("small", "a") > 128
    assert cached("small", "b") == cached("large", "a") == 0


def test_null_means_absent(server):
    names = "model n stop seed echo stream stream_options logit_bias top_p suffix best_of user anything"
    body = {"prompt": PROMPT, "temperature": 0}
    plain, nulls = (
        server.http.post("/v1/completions", json=each).json()["choices"]
        for each in (body, body | dict.fromkeys(names.split()))
    )
    assert plain == nulls


def test_an_unknown_model_is_a_404_that_names_it(server):
    with pytest.raises(openai.NotFoundError, match="nobody") as caught:
        complete(server, "nobody", stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
