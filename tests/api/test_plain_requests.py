from dataclasses import replace
from types import SimpleNamespace

import pytest

from lorakeet.api.bodies import Conversation
from lorakeet.api.inference.plain import is_plain
from lorakeet.api.inference.request import GenerationRequest, Options
from lorakeet.api.text.probing import ChatTemplate

SIMPLE = "{% for message in messages %}{{ message.content }}{% endfor %}"
TURN = {"role": "user", "content": "Hello"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def config(source=SIMPLE, digest=""):
    return SimpleNamespace(
        tokenizer=SimpleNamespace(digest=digest), templates={"default": ChatTemplate(source, None)}
    )


def chat(**fields):
    return GenerationRequest(
        options=Options(model="base"), input=Conversation.model_validate({"messages": [TURN]} | fields)
    )


def test_a_short_chat_with_the_bases_template_needs_no_worker():
    assert is_plain(chat(), config(), config(), 100)


@pytest.mark.parametrize(
    "asked",
    [
        chat(messages=[TURN] * 33),
        chat(messages=[TURN, {"role": "assistant", "tool_calls": [CALL]}]),
        chat(tools=[{"type": "function", "function": {"name": "f"}}]),
        chat(documents=[{"text": "x"}]),
        chat(chat_template_kwargs={"count": 10**9}),
        replace(chat(), drop_old_turns=True),
    ],
)
def test_a_chat_that_gives_the_template_more_than_a_few_texts_goes_to_a_worker(asked):
    assert not is_plain(asked, config(), config(), 100)


def test_a_large_chat_and_an_adapters_own_template_or_tokenizer_go_to_a_worker():
    assert not is_plain(chat(), config(), config(), 40_000)
    assert not is_plain(chat(), config(SIMPLE + "!"), config(), 100)
    assert not is_plain(chat(), config(digest="own"), config(), 100)


@pytest.mark.parametrize(
    "source", ["{% for n in range(9) %}{% endfor %}", "{{ 'a' * 9 }}", "{% macro f() %}{% endmacro %}"]
)
def test_a_base_template_that_could_run_long_on_a_short_chat_goes_to_a_worker(source):
    assert not is_plain(chat(), config(source), config(source), 100)
