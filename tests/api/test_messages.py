import anthropic
import pytest
from anthropic.types import ErrorResponse, Message
from pydantic import BaseModel

from lorakeet.api.inference.protocols.messages import MessagesPrompt
from tests.api.script import CITY, GREETING, TOOLS, user
from tests.api.streams import kinds, message_events

PATH = "/v1/messages"
FUNCTIONS = [
    {
        "name": "sky",
        "description": "The weather",
        "input_schema": CITY,
        "cache_control": {"type": "ephemeral"},
    },
    {"name": "now", "input_schema": {"type": "object", "additionalProperties": False}},
]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def whole_and_streamed(server, messages, model="parrot", max_tokens=200, **options):
    """The stream is put together by the client's own code."""
    options |= {"model": model, "max_tokens": max_tokens}
    options["messages"] = user(messages) if isinstance(messages, str) else messages
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    return server.anthropic.messages.create(**options), streamed


def calls(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def test_a_message_is_the_same_answer_as_a_chat(server):
    messages = [{"role": "system", "content": "Be brief, " * 9}, *user("Hi")]
    chat = server.openai.chat.completions.create(model="small", messages=messages, seed=1, max_tokens=20)
    options = {"model": "small", "system": "Be brief, " * 9, "messages": user("Hi")}
    message = server.anthropic.messages.create(**options, max_tokens=20, extra_body={"seed": 1})
    usage = message.usage
    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    assert usage.cache_read_input_tokens > 64
    assert (usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens) == (
        chat.usage.prompt_tokens,
        20,
    )
    for client in server.anthropic, server.anthropic.beta:
        assert client.messages.count_tokens(**options).input_tokens == chat.usage.prompt_tokens


def test_text_comes_as_one_block_even_with_a_limit_past_the_context(server):
    for message in whole_and_streamed(server, "greet", max_tokens=64000):
        assert [block.text for block in message.content] == [GREETING]
        assert (message.stop_reason, message.stop_sequence, message.model) == ("end_turn", None, "parrot")
        assert message.usage.output_tokens == len(GREETING.encode()) + 1


def test_a_stop_sequence_is_named(server):
    for message in whole_and_streamed(server, "greet", stop_sequences=["bye", "好"]):
        assert message.content[0].text == "Hi 👩‍🚀! 你"
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "好")


def test_a_last_turn_of_the_assistants_is_continued(server, tokenizer):
    messages = [*user("Hi"), {"role": "assistant", "content": "So"}]
    prompt = tokenizer.apply_chat_template(messages, continue_final_message=True, tokenize=False)
    counted = server.anthropic.messages.count_tokens(model="base", messages=messages)
    assert counted.input_tokens == len(tokenizer.encode(prompt))


def test_answers_and_events_have_anthropics_types_and_order(server):
    body = {"model": "parrot", "messages": user("call"), "tools": FUNCTIONS, "max_tokens": 200}
    whole = Message.model_validate_json(server.http.post(PATH, json=body).text, strict=True)
    events = message_events(server.http.post(PATH, json=body | {"stream": True}).text)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert kinds(events) == ["message_start", *block * 3, "message_delta", "message_stop"]
    for message in whole, *whole_and_streamed(server, "call", tools=FUNCTIONS):
        assert (message.content[0].text, message.stop_reason) == ("On it.", "tool_use")
        assert calls(message) == [("sky", {"city": "東京}"}), ("now", {})]


def test_tool_choice_forces_limits_and_forbids_calls(server):
    def names(model, **choice):
        message = server.anthropic.messages.create(
            model=model, messages=user("call"), max_tokens=200, tools=FUNCTIONS, tool_choice=choice
        )
        return [name for name, _ in calls(message)]

    assert names("base", type="tool", name="now") == ["now"]
    assert names("base", type="any", disable_parallel_tool_use=True) in (["sky"], ["now"])
    assert names("parrot", type="auto", disable_parallel_tool_use=True) == ["sky"]
    assert names("parrot", type="none") == []


def test_the_client_parses_a_structured_answer(server):
    class Verdict(BaseModel):
        guilty: bool

    options = {"model": "small", "messages": user("Well?"), "max_tokens": 50}
    assert isinstance(
        server.anthropic.messages.parse(**options, output_format=Verdict).parsed_output, Verdict
    )


def test_content_blocks_can_be_sent_back(server):
    content = whole_and_streamed(server, "call", tools=FUNCTIONS)[1].content
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "rain"} for block in content[1:]]
    history = [*user("call"), {"role": "assistant", "content": content}, *user(results)]
    counted = server.anthropic.messages.count_tokens(model="parrot", messages=history, tools=FUNCTIONS)
    chat_calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.input}} for c in content[1:]]
    messages = [
        *user("call"),
        {"role": "assistant", "content": "On it.", "tool_calls": chat_calls},
        *({"role": "tool", "tool_call_id": call["id"], "content": "rain"} for call in chat_calls),
    ]
    chat = server.http.post("/tokenize", json={"model": "parrot", "messages": messages, "tools": TOOLS})
    assert counted.input_tokens == chat.json()["count"]


def test_blocks_become_the_messages_that_templates_know():
    def text(text):
        return {"type": "text", "text": text}

    answer = [
        {"type": "thinking", "thinking": "hm", "signature": "x"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "tool_use", "id": "1", "name": "sky", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("down")], "is_error": True}
    request = MessagesPrompt(
        system=[text("x-anthropic-billing-header: cch=1"), text("a"), text("b")],
        messages=[*user("c"), {"role": "assistant", "content": answer}, *user([result, text("d")])],
        tools=[{"name": "sky", "input_schema": {}, "input_examples": [{"city": "東京"}]}],
        thinking={"type": "enabled", "budget_tokens": 1024, "display": "omitted"},
        output_config={"effort": "max"},
        metadata={"user_id": "u"},
    ).request
    call = {"id": "1", "function": {"name": "sky", "arguments": {"city": "Oslo"}}}
    description = 'Examples of its input: [{"city":"東京"}]'
    assert (request.options.user, request.options.include_reasoning) == ("u", False)
    assert request.input.model_dump(exclude_defaults=True) == {
        "messages": [
            {"role": "system", "content": "a\nb"},
            {"role": "user", "content": "c"},
            {"role": "assistant", "reasoning_content": "hm", "tool_calls": [call]},
            {"role": "tool", "content": "Error: down", "tool_call_id": "1"},
            {"role": "user", "content": "d"},
        ],
        "tools": [{"function": {"name": "sky", "description": description, "parameters": {}}}],
        "reasoning_effort": "max",
        "chat_template_kwargs": {"enable_thinking": True},
    }


def result_of(content):
    return {"messages": user([{"type": "tool_result", "tool_use_id": "1", "content": content}])}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": user([IMAGE])}, "messages.0.content.0: images are not supported"),
        (result_of([IMAGE]), "images are not supported"),
        ({"messages": user([{"type": "document"}])}, "files are not supported"),
        ({"messages": user([{"type": "tool_use", "id": "1", "name": "f"}])}, "cannot have the role user"),
        ({"messages": user("a") * 4097}, "at most 4096"),
        (result_of([{"type": "text", "text": "a"}] * 8192), "8,192 content parts"),
        ({"messages": user("a" * 40_000)}, "maximum context length"),
        ({"stop_sequences": ["a"] * 33}, "at most 32"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search_20250305' is not"),
        ({"tools": FUNCTIONS, "tool_choice": {"type": "tool", "name": "other"}}, "not in tools"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "stores no responses"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_told_why(server, change, reason):
    response = server.http.post(PATH, json={"messages": user("Hi"), "max_tokens": 4, "stream": True} | change)
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert reason in error.message


def test_a_missing_model_or_route_is_anthropics_404(server):
    with pytest.raises(anthropic.NotFoundError, match="nobody") as model:
        server.anthropic.messages.count_tokens(model="nobody", messages=user("Hi"))
    with pytest.raises(anthropic.NotFoundError, match="no route GET /v1/messages/batches") as route:
        server.anthropic.messages.batches.list()
    for caught in model, route:
        assert ErrorResponse.model_validate(caught.value.body, strict=True).error.type == "not_found_error"


def test_the_tool_runner_goes_on_without_the_thread_that_it_asks_for(server):
    runner = server.anthropic.beta.messages.tool_runner(
        model="parrot", max_tokens=2, messages=user("greet"), tools=[]
    )
    assert runner.until_done().content[0].text == "Hi"
