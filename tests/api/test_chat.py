import json

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.api.script import CITY, GREETING, TOOLS, events, user


def chat(server, question, model="parrot", **options):
    messages = user(question) if isinstance(question, str) else question
    return server.openai.chat.completions.create(model=model, messages=messages, **options)


def whole_and_streamed(server, question, model="parrot", **options):
    """The stream is put together by the client's own code."""
    with server.openai.chat.completions.stream(model=model, messages=user(question), **options) as stream:
        streamed = stream.get_final_completion()
    return chat(server, question, model, **options).choices[0], streamed.choices[0]


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]


def rendered(server, model, messages, **options):
    tokens = server.http.post("/tokenize", json={"model": model, "messages": messages, **options}).json()[
        "tokens"
    ]
    return server.http.post("/detokenize", json={"model": model, "tokens": tokens}).json()["prompt"]


def test_a_chat_is_a_completion_of_the_models_template(server, tokenizer):
    prompt = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True, tokenize=False)
    expected = server.openai.completions.create(model="small", prompt=prompt, temperature=0, max_tokens=20)
    answer = chat(server, "Hi", "small", temperature=0, max_completion_tokens=20)
    assert answer.choices[0].message.content == expected.choices[0].text
    assert answer.usage.total_tokens == expected.usage.total_tokens


def test_an_adapter_uses_its_own_template_and_sampling_defaults(server):
    for choice in whole_and_streamed(server, "greet"):
        assert (choice.message.role, choice.message.content) == ("assistant", GREETING)
        assert choice.finish_reason == "stop"
    assert rendered(server, "parrot", user("greet")) == "greet<|im_start|>"
    assert rendered(server, "small", user("greet")).startswith("<|im_start|>user\n")


@pytest.mark.parametrize("extra", [{}, {"messages": user("call"), "tools": TOOLS}])
def test_answers_and_chunks_have_openais_shape(server, extra):
    body = {"model": "parrot", "messages": user("greet"), "logprobs": True, "top_logprobs": 2} | extra
    ChatCompletion.model_validate_json(server.http.post("/v1/chat/completions", json=body).text, strict=True)
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    raw = events(server.http.post("/v1/chat/completions", json=streamed))
    chunks = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in raw]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [bool(chunk.usage) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert len({chunk.id for chunk in chunks}) == 1


def test_logprobs_carry_the_bytes_of_split_characters(server):
    for choice in whole_and_streamed(server, "greet", logprobs=True, top_logprobs=4):
        *said, end = choice.logprobs.content
        assert bytes(byte for token in said for byte in token.bytes).decode() == GREETING
        assert end.token == "<|im_end|>"
        assert all(len(t.top_logprobs) == 4 and t.top_logprobs[0].logprob == t.logprob for t in said)


def test_parts_developer_messages_and_prefills_reach_the_template(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": "So", "refusal": None},
    ]
    text = rendered(server, "base", messages, continue_final_message=True)
    assert text == "<|im_start|>system\na\nb<|im_end|>\n<|im_start|>assistant\nSo"


@pytest.mark.parametrize("seed", range(3))
def test_a_random_model_is_constrained_to_a_schema(server, seed):
    schema = CITY | {
        "properties": CITY["properties"] | {"n": {"type": "integer", "minimum": 3, "maximum": 9}}
    }
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema, "strict": True}}
    whole, streamed = whole_and_streamed(server, "Where?", "large", response_format=format, seed=seed)
    cities = [{"city": "Oslo"}, {"city": "東京"}]
    assert json.loads(whole.message.content) in cities + [c | {"n": n} for c in cities for n in range(3, 10)]
    assert (whole.finish_reason, whole.message.content) == ("stop", streamed.message.content)


@pytest.mark.parametrize(
    ("form", "allowed"),
    [
        ({"choice": ['"yes" | /no/', "東京\n\\ 🦜"]}, {'"yes" | /no/', "東京\n\\ 🦜"}),
        ({"regex": r"^[ab]/\.\n$"}, {"a/.\n", "b/.\n"}),
        ({"json": CITY}, {'{"city": "Oslo"}', '{"city": "東京"}'}),
        ({"json": '{"type": "boolean"}'}, {"true", "false"}),
    ],
)
def test_vllms_structured_outputs_constrain_the_answer(server, form, allowed):
    answer = chat(
        server, "Hm", "small", n=24, seed=0, temperature=20, extra_body={"structured_outputs": form}
    )
    assert {choice.message.content for choice in answer.choices} == allowed


def test_json_mode_opens_an_object(server):
    answer = chat(server, "greet", response_format={"type": "json_object"}, max_tokens=5)
    assert answer.choices[0].message.content.startswith("{")


def test_tool_calls_are_parsed_with_tool_choice_auto(server):
    for choice in whole_and_streamed(server, "call", tools=TOOLS):
        assert (choice.message.content, choice.finish_reason) == ("On it.", "tool_calls")
        assert calls(choice) == [("sky", {"city": "東京}"}), ("now", {})]
        assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_strict_tools_schema_is_enforced_with_tool_choice_auto(server):
    """Unconstrained, the parrot adapter asks for a city that the schema does not have."""
    tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    choice = chat(server, "call", tools=tools, max_tokens=90, parallel_tool_calls=False).choices[0]
    assert (choice.message.content, calls(choice)) == ("On it.", [("sky", {"city": "東京"})])


def test_calls_can_be_limited_to_one_or_none(server):
    one = chat(server, "call", tools=TOOLS, parallel_tool_calls=False).choices[0]
    none = chat(server, "call", tools=TOOLS, tool_choice="none").choices[0]
    assert [name for name, _ in calls(one)] == ["sky"]
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sky"}}])
def test_tool_choice_can_force_a_call_on_any_model(server, choice):
    whole, streamed = whole_and_streamed(server, "Hm", "base", tools=TOOLS, tool_choice=choice, seed=3)
    allowed = [("sky", {"city": "Oslo"}), ("sky", {"city": "東京"})] + [("now", {})] * (choice == "required")
    assert calls(whole) == calls(streamed) != []
    assert all(call in allowed for call in calls(whole))
    assert (whole.message.content, whole.finish_reason) == (None, "tool_calls")


def test_an_answer_with_calls_can_be_sent_back_to_any_template(server):
    answer = chat(server, "call", tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "rain"}
    history = [*user("call"), answer.model_dump(), result]
    call = '{"name": "sky", "arguments": {"city": "東京}"}}'
    assert f"<tool_call>{call}</tool_call>" in rendered(server, "parrot", history, tools=TOOLS)
    assert all(
        text in rendered(server, "base", history, tools=TOOLS) for text in (call, "The weather", "rain")
    )


def test_a_model_with_no_known_format_cannot_choose_tools(server):
    with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
        chat(server, "call", "base", tools=TOOLS)
