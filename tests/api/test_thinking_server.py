"""A served model that thinks. Its weights are random, so biases on its logits decide what it says."""

import json

import pytest

from tests.api.script import CITY, TOOLS, user
from tests.support import tiny
from tests.support.chat_templates import AGENT_TEMPLATES
from tests.support.server import Server

CITIES = [{"city": "Oslo"}, {"city": "東京"}]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """The markers are special tokens, which an answer's text would skip."""
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template = AGENT_TEMPLATES["qwen3_5"]
    tokenizer.save_pretrained(tiny.save_model(folder / "model", vocab_size=320, max_position_embeddings=2048))
    flags = ["--reasoning-parser", "qwen3", "--default-chat-template-kwargs", '{"enable_thinking": false}']
    with Server(folder / "model", *flags, folder=folder) as server:
        # It says "m" until the penalty outweighs the difference, and then ends its thinking.
        server.biases = {tokenizer.encode("m")[0]: 100, tokenizer.encode("</think>")[0]: 90}
        yield server


def whole_and_streamed(server, **options):
    options |= {"model": "base", "messages": user("Q"), "logit_bias": server.biases, "temperature": 0}
    options |= {"frequency_penalty": 2, "max_tokens": 200}
    with server.openai.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    return server.openai.chat.completions.create(**options).choices[0], streamed.choices[0]


@pytest.mark.parametrize("effort", [None, "low"])
def test_a_schema_holds_after_the_thinking(thinker, effort):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    for choice in whole_and_streamed(thinker, response_format=format, reasoning_effort=effort):
        assert json.loads(choice.message.content) in CITIES
        assert set(getattr(choice.message, "reasoning", None) or "") == ({"m"} if effort else set())


def test_a_forced_call_follows_the_thinking_and_no_stop_string_cuts_it(thinker):
    named = {"type": "function", "function": {"name": "sky"}}
    options = {"tool_choice": named, "reasoning_effort": "high", "stop": ["m", "city"]}
    options["tools"] = [{**TOOLS[0], "function": TOOLS[0]["function"] | {"strict": True}}]
    for choice in whole_and_streamed(thinker, **options):
        assert (choice.finish_reason, set(choice.message.reasoning_content)) == ("tool_calls", {"m"})
        assert json.loads(choice.message.tool_calls[0].function.arguments) in CITIES


def test_a_completion_follows_an_ebnf_grammar(thinker):
    grammar = {"grammar": 'root ::= "(" inner ")"\ninner ::= "a" | [é]'}
    answer = thinker.openai.completions.create(
        model="base", prompt="Q", n=16, seed=0, extra_body={"structured_outputs": grammar}
    )
    assert {choice.text for choice in answer.choices} == {"(a)", "(é)"}
