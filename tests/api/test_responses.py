import json

import openai
import pytest
from openai.types.responses import Response
from pydantic import BaseModel

from lorakeet.api.inference.protocols.responses import Responses
from tests.api.script import CITY, GREETING, TOOLS, user
from tests.api.streams import kinds, response_events

PATH = "/v1/responses"
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
TEXT_EVENTS = ["content_part.added", "output_text.delta", "output_text.done", "content_part.done"]
CALL_EVENTS = ["function_call_arguments.delta", "function_call_arguments.done"]


def whole_and_streamed(server, input, model="parrot", **options):
    """The stream is put together by the client's own code."""
    with server.openai.responses.stream(model=model, input=input, **options) as stream:
        streamed = stream.get_final_response()
    return server.openai.responses.create(model=model, input=input, **options), streamed


def calls(response):
    return [
        (item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"
    ]


def item_events(*inner):
    return ["output_item.added", *inner, "output_item.done"]


def test_a_response_is_the_same_answer_as_a_chat(server):
    messages = [{"role": "system", "content": "Be brief"}, *user("Hi")]
    chat = server.openai.chat.completions.create(model="small", messages=messages, seed=1, max_tokens=20)
    options = {"model": "small", "instructions": "Be brief", "input": "Hi"}
    response = server.openai.responses.create(**options, max_output_tokens=20, extra_body={"seed": 1})
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert server.openai.responses.input_tokens.count(**options).input_tokens == chat.usage.prompt_tokens


def test_text_comes_as_one_message(server):
    for response in whole_and_streamed(server, "greet", metadata={"run": "7"}, store=True):
        assert (response.output_text, response.status, response.model) == (GREETING, "completed", "parrot")
        assert [item.type for item in response.output] == ["message"]
        assert (response.metadata, response.store) == ({"run": "7"}, False)
        assert response.usage.output_tokens == len(GREETING.encode()) + 1


def test_answers_and_events_have_openais_types_and_order(server):
    body = {"model": "parrot", "input": "call", "tools": FUNCTIONS, "top_logprobs": 2}
    whole = Response.model_validate_json(server.http.post(PATH, json=body).text, strict=True)
    events = response_events(server.http.post(PATH, json=body | {"stream": True}).text)
    items = item_events(*TEXT_EVENTS) + 2 * item_events(*CALL_EVENTS)
    assert kinds(events) == ["created", "in_progress", *items, "completed"]
    assert [event.item for event in events if event.type == "response.output_item.done"] == (
        events[-1].response.output
    )
    for response in whole, events[-1].response:
        assert (response.output_text, calls(response)) == (
            "On it.",
            [("sky", {"city": "東京}"}), ("now", {})],
        )
        assert [tool.name for tool in response.tools] == ["sky", "now"]
        assert "".join(each.token for each in response.output[0].content[0].logprobs).startswith("On it.")


def test_logprobs_are_those_of_the_text(server):
    for response in whole_and_streamed(server, "greet", include=["message.output_text.logprobs"]):
        logprobs = response.output[0].content[0].logprobs
        assert bytes(byte for each in logprobs for byte in each.bytes).decode() == GREETING


def test_an_answer_that_is_cut_short_is_incomplete(server):
    body = {"model": "parrot", "input": "greet", "max_output_tokens": 2, "stream": True}
    last = response_events(server.http.post(PATH, json=body).text)[-1]
    assert (last.type, last.response.output_text) == ("response.incomplete", "Hi")
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert last.response.output[0].status == "incomplete"


def test_a_limit_past_the_context_is_no_error(server):
    assert whole_and_streamed(server, "greet", max_output_tokens=10**6)[0].output_text == GREETING


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "sky"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "sky"}]},
    ],
)
def test_tool_choice_can_force_a_call(server, choice):
    for response in whole_and_streamed(server, "Hm", "base", tools=FUNCTIONS, tool_choice=choice):
        assert [name for name, _ in calls(response)][:1] == ["sky"]
        assert all(name == "sky" and args["city"] in ("Oslo", "東京") for name, args in calls(response))


def test_the_client_parses_a_structured_answer(server):
    class Verdict(BaseModel):
        guilty: bool

    response = server.openai.responses.parse(model="small", input="Well?", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_output_items_can_be_sent_back(server):
    output = whole_and_streamed(server, "call", tools=FUNCTIONS)[1].output
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "rain"} for item in output[1:]
    ]
    options = {"model": "parrot", "tools": FUNCTIONS}
    counted = server.openai.responses.input_tokens.count(input=[*user("call"), *output, *results], **options)
    chat_calls = [
        {"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in output[1:]
    ]
    messages = [
        *user("call"),
        {"role": "assistant", "content": "On it.", "tool_calls": chat_calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in chat_calls),
    ]
    chat = server.http.post("/tokenize", json={"model": "parrot", "messages": messages, "tools": TOOLS})
    assert counted.input_tokens == chat.json()["count"]


def test_the_items_of_one_answer_become_one_message():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"text": "short"}], "content": [{"text": "long"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "b"}]},
        {"type": "function_call", "call_id": "1", "name": "now", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "noon"},
        {"type": "reasoning", "summary": [{"text": "short"}], "encrypted_content": "x"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "no"}]},
    ]
    conversation = Responses(input=items, reasoning={"effort": "low", "summary": "auto"}).request.input
    assert conversation.model_dump(exclude_defaults=True) == {
        "reasoning_effort": "low",
        "messages": [
            {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
            {
                "role": "assistant",
                "content": "b",
                "reasoning_content": "long",
                "tool_calls": [{"id": "1", "function": {"name": "now"}}],
            },
            {"role": "tool", "content": "noon", "tool_call_id": "1"},
            {"role": "assistant", "content": "no", "reasoning_content": "short"},
        ],
    }


def test_truncation_drops_as_few_old_turns_as_it_must(server):
    def turn(text):
        return [*user(text), {"role": "assistant", "content": "Yes"}]

    options = {"model": "base", "instructions": "Be brief", "max_output_tokens": 1}
    kept = [*turn("short"), *user("Well?")]
    history = [*turn("first"), *turn("a" * 40_000), *kept]
    response = server.openai.responses.create(input=history, truncation="auto", **options)
    assert (
        response.usage.input_tokens
        == server.openai.responses.create(input=kept, **options).usage.input_tokens
    )
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        server.openai.responses.create(input=history, **options)


@pytest.mark.parametrize(
    ("change", "param", "reason"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"conversation": "conv_1"}, "conversation", "stores no responses"),
        ({"background": True}, "background", "stores no responses"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores no prompts"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0", "stores no responses"),
        ({"input": [{"id": "msg_1"}]}, "input.0", "stores no responses"),
        ({"input": user([{"type": "input_image", "image_url": "x"}])}, "input.0", "images are not supported"),
        (
            {"input": [{"type": "function_call_output", "call_id": "1", "output": [{"type": "input_file"}]}]},
            "input.0",
            "files are not supported",
        ),
        ({"input": [{"type": "shell_call"}]}, "input.0", "the type 'shell_call' is not supported"),
        ({"input": [{}]}, "input.0", "role: Field required"),
        ({"input": []}, "input", "at least one item"),
        ({"input": user("a") * 4097}, "input", "at most 4096"),
        ({"input": user([{"type": "input_text", "text": "a"}] * 3) * 2731}, "input", "8,192 content parts"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "the type 'web_search' is not supported"),
        ({"tools": FUNCTIONS * 65}, "tools", "at most 128"),
        (
            {"tool_choice": {"type": "allowed_tools", "tools": [{"type": "function", "name": "x"}]}},
            "tool_choice",
            "not in tools",
        ),
        (
            {
                "text": {"format": {"type": "json_schema", "schema": CITY}},
                "structured_outputs": {"regex": "a"},
            },
            "text.format",
            "not both",
        ),
        ({"top_logprobs": 25}, "top_logprobs", "at most 24"),
        ({"top_logprobs": 20, "min_tokens": 30_000}, "", "limit of 64 MiB"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_told_why(server, change, param, reason):
    response = server.http.post(PATH, json={"input": "Hi", "stream": True} | change)
    error = response.json()["error"]
    assert response.status_code == 400
    assert (error["param"] or "").startswith(param)
    assert reason in error["message"]


def test_routes_that_need_stored_state_say_so(server):
    responses = server.openai.responses
    for ask in (responses.retrieve, responses.delete, responses.cancel, responses.input_items.list):
        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            ask("resp_1")
    with pytest.raises(openai.BadRequestError, match="stores no responses or conversations"):
        server.openai.conversations.create()
    with pytest.raises(openai.NotFoundError, match="no route POST /v1/responses/compact"):
        responses.compact(model="base", input="Hi")
