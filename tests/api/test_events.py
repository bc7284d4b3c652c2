"""Tokens become typed pieces, and each API's client reads the same pieces back, however they were cut."""

import itertools
import json
import random
import shutil

import anthropic
import httpx2
import openai
import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response

from lorakeet.api.errors import ApiError
from lorakeet.api.inference.choice import Choice
from lorakeet.api.inference.events import Usage
from lorakeet.api.inference.preprocess import Prompt
from lorakeet.api.inference.protocols.base import Answerer
from lorakeet.api.inference.protocols.chat import Chat
from lorakeet.api.inference.protocols.messages import Messages
from lorakeet.api.inference.protocols.responses import Responses
from lorakeet.api.text.config_cache import TextConfigCache
from lorakeet.api.text.pieces import Arguments, CallStart, Reasoning, Text
from lorakeet.engine.messages import Logprobs, Token
from tests.api.script import user
from tests.api.streams import message_events, response_events

ANSWER = [
    ("reasoning", "Hm.\n\nSo"),
    ("text", 'A "b"\n\n'),
    ("sky", '{"city": "x.y"}'),
    ("now", "{}"),
    ("reasoning", "More"),
    ("text", "End. Bye"),
]
BODIES = {
    Chat: {"messages": user("Hi")},
    Responses: {"input": "Hi"},
    Messages: {"messages": user("Hi"), "max_tokens": 99},
}


@pytest.fixture(scope="module")
def byte_tokenizer(model):
    return TextConfigCache(model, 1).base.tokenizer


class Script:
    """Stands in for an output format and its parser. Each character is a token, whose kind is known."""

    def __init__(self, blocks):
        self.thinking = self.called = False
        self._steps = iter(
            [(number, kind, at) for number, (kind, text) in enumerate(blocks) for at in range(len(text))]
        )

    def parser(self):
        return self

    def feed(self, text, last):
        if not text:
            return []
        number, kind, at = next(self._steps)
        self.thinking = kind == "reasoning"
        if kind in ("text", "reasoning"):
            return [Text(text) if kind == "text" else Reasoning(text)]
        self.called = True
        return [CallStart(number - 2, kind)] * (at == 0) + [Arguments(number - 2, text)]


def respond(api, tokenizer, blocks=ANSWER, *, seed=None, finish="stop", failure=None, **fields):
    """The response's text. With a seed it is streamed, and sent after random tokens."""
    body = api(**BODIES[api] | fields, stream=seed is not None)
    writer, usage = body.writer(Answerer("base", None, tokenizer.pieces)), Usage(1)
    choice = Choice(0, Prompt([1], []), body.request, tokenizer.pieces, usage, Script(blocks))
    tokens = tokenizer.encode("".join(text for _, text in blocks), False) + [0] * (finish == "stop")
    logprobs = None if body.request.logprobs is None else Logprobs(-1.0, [])
    data, rng = b"", random.Random(seed)
    for number, token in enumerate(tokens, 1):
        choice.add(Token(0, token, finish if number == len(tokens) else None, logprobs))
        if choice.finish:
            break
        if seed is not None and rng.random() < 1 / (1 + 3 * seed):
            data += writer.write([choice.take()], usage, last=False)
    return (
        data + (writer.error(failure) if failure else writer.write([choice.take()], usage, True))
    ).decode()


def replaying(client_type, text):
    response = httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})
    http_client = httpx2.Client(transport=httpx2.MockTransport(lambda _: response))
    return client_type(api_key="none", base_url="http://127.0.0.1", http_client=http_client)


def read_chat(text):
    with replaying(openai.OpenAI, text).chat.completions.stream(model="base", **BODIES[Chat]) as stream:
        return stream.get_final_completion()


def read_response(text):
    with replaying(openai.OpenAI, text).responses.stream(model="base", **BODIES[Responses]) as stream:
        return stream.get_final_response()


def read_message(text):
    with replaying(anthropic.Anthropic, text).messages.stream(model="base", **BODIES[Messages]) as stream:
        return stream.get_final_message()


def blocks_of_response(response):
    return [
        (item.name, item.arguments)
        if item.type == "function_call"
        else ("text" if item.type == "message" else "reasoning", item.content[0].text)
        for item in response.output
    ]


def blocks_of_message(message):
    return [
        (block.name, json.dumps(block.input))
        if block.type == "tool_use"
        else (("text", block.text) if block.type == "text" else ("reasoning", block.thinking))
        for block in message.content
    ]


@pytest.mark.parametrize("seed", range(6))
def test_a_chat_has_the_reasoning_the_text_and_the_calls(byte_tokenizer, seed):
    whole = ChatCompletion.model_validate_json(respond(Chat, byte_tokenizer), strict=True)
    stream = respond(Chat, byte_tokenizer, seed=seed, stream_options={"include_usage": True})
    for event in stream.split("\n\n")[:-2]:
        ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True)
    for answer in whole, read_chat(stream):
        message = answer.choices[0].message
        assert message.reasoning == message.reasoning_content == "Hm.\n\nSoMore"
        assert (message.content, answer.choices[0].finish_reason) == ('A "b"\n\nEnd. Bye', "tool_calls")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == ANSWER[2:4]
        assert answer.usage.completion_tokens_details.reasoning_tokens >= len("Hm.\n\nSoMore")


@pytest.mark.parametrize("seed", range(6))
def test_a_response_has_an_item_for_each_block(byte_tokenizer, seed):
    whole = Response.model_validate_json(respond(Responses, byte_tokenizer, top_logprobs=1), strict=True)
    stream = respond(Responses, byte_tokenizer, seed=seed, top_logprobs=1)
    deltas = [event for event in response_events(stream) if event.type.endswith(".delta")]
    by_item = itertools.groupby(deltas, lambda event: event.item_id)
    assert ["".join(event.delta for event in group) for _, group in by_item] == [text for _, text in ANSWER]
    for response in whole, read_response(stream):
        assert blocks_of_response(response) == ANSWER
        for part in (item.content[0] for item in response.output if item.type == "message"):
            assert part.text.endswith(scored := "".join(each.token for each in part.logprobs))
            assert len(scored) >= len(part.text) - 1  # the token that ends the thinking counts as thinking


@pytest.mark.parametrize("seed", range(6))
def test_a_message_has_a_content_block_for_each_block(byte_tokenizer, seed):
    whole = Message.model_validate_json(respond(Messages, byte_tokenizer), strict=True)
    stream = respond(Messages, byte_tokenizer, seed=seed)
    assert message_events(stream)[0].message.usage.output_tokens == 0
    for message in whole, read_message(stream):
        assert (blocks_of_message(message), message.stop_reason) == (ANSWER, "tool_use")
        assert message.content[0].signature


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "."}, [*ANSWER[:-1], ("text", "End")]),
        ({"stop": "\n\nEnd"}, ANSWER),
        ({"stop": "Bye!"}, ANSWER),
        ({"stop": '"\n', "include_stop_str_in_output": True}, [ANSWER[0], ("text", 'A "b"\n')]),
        ({"include_reasoning": False}, [block for block in ANSWER if block[0] != "reasoning"]),
    ],
)
def test_stop_strings_cut_only_text_and_reasoning_can_be_left_out(byte_tokenizer, fields, expected):
    whole = Response.model_validate_json(respond(Responses, byte_tokenizer, **fields))
    streamed = read_response(respond(Responses, byte_tokenizer, seed=0, **fields))
    assert blocks_of_response(whole) == blocks_of_response(streamed) == expected


def test_an_empty_answer_is_still_a_message_in_a_response(byte_tokenizer):
    whole = Response.model_validate_json(respond(Responses, byte_tokenizer, []), strict=True)
    streamed = read_response(respond(Responses, byte_tokenizer, [], seed=0))
    assert blocks_of_response(whole) == blocks_of_response(streamed) == [("text", "")]


def test_a_call_that_is_cut_short_is_not_reported_as_whole(byte_tokenizer):
    blocks = [*ANSWER[:2], ("sky", '{"days": 2, "city": "Os')]
    options = {"finish": "length", "max_tokens": sum(len(text) for _, text in blocks)}
    whole = Message.model_validate_json(respond(Messages, byte_tokenizer, blocks, **options), strict=True)
    for message in whole, read_message(respond(Messages, byte_tokenizer, blocks, seed=1, **options)):
        assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {"days": 2})
    response = Response.model_validate_json(
        respond(Responses, byte_tokenizer, blocks, **options), strict=True
    )
    assert [item.status for item in response.output] == ["completed", "completed", "incomplete"]


def test_a_message_says_when_the_context_ran_out_and_keeps_arguments_that_are_no_json(byte_tokenizer):
    blocks = [*ANSWER[:2], ("sky", "{city}"), ("text", "So")]
    message = Message.model_validate_json(respond(Messages, byte_tokenizer, blocks, finish="length"))
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.content[2].input == {"INVALID_JSON": "{city}"}


@pytest.mark.parametrize(
    ("api", "read", "error_type"),
    [
        (Chat, read_chat, openai.APIError),
        (Responses, read_response, openai.APIError),
        (Messages, read_message, anthropic.APIError),
    ],
)
def test_a_failure_in_a_stream_is_raised_by_the_client(byte_tokenizer, api, read, error_type):
    failure = ApiError("the engine has stopped", status=503, code="engine_failed")
    stream = respond(api, byte_tokenizer, seed=0, failure=failure)
    with pytest.raises(error_type, match="the engine has stopped"):
        read(stream)
    if api is Responses:
        assert response_events(stream)[-1].code == "engine_failed"


def test_a_served_model_that_thinks_has_its_reasoning_apart_in_the_new_apis(
    server, adapters, tokenizer, tmp_path
):
    shutil.copytree(adapters["small"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% endfor %}"
        "<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    server.http.post("/v1/load_lora_adapter", json={"lora_name": "thinker", "lora_path": str(tmp_path)})
    options = {
        "model": "thinker",
        "extra_body": {"allowed_token_ids": tokenizer.encode("x"), "max_tokens": 3},
    }
    try:
        response = server.openai.responses.create(input="Hi", **options)
        on, off = (
            server.anthropic.messages.create(**BODIES[Messages], thinking={"type": kind}, **options)
            for kind in ("adaptive", "disabled")
        )
    finally:
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "thinker", "lora_int_id": 1})
    assert blocks_of_response(response) == blocks_of_message(on) == [("reasoning", "xxx")]
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert blocks_of_message(off) == [("text", "xxx")]
