"""Thinking: how it is split from the answer, kept free of grammars, asked for, and passed back."""

import json
import random

import pytest

from tests.api.script import CITY, user
from tests.support.answers import Answer, Chat, tool

ON = {"chat_template_kwargs": {"enable_thinking": True}}
OFF = {"chat_template_kwargs": {"enable_thinking": False}}
TOOLS = [tool("sky", CITY)]
OSLO = '{"city": "Oslo"}'
CALL = f'<tool_call>\n{{"name": "sky", "arguments": {OSLO}}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
# How each model writes its thinking, and then its answer.
WRITES = {
    "qwen3": ("<think>\n{}\n</think>\n\n", "{}"),
    "qwen3_5": ("{}\n</think>\n\n", "{}"),
    "smollm3": ("<think>\n{}\n</think>\n", "{}"),
    "olmo3_think": ("{}</think>\n\n", "{}"),
    "granite3_3": ("<think>{}</think>", "<response>{}</response>"),
    "ministral3": ("[THINK]{}[/THINK]", "{}"),
    "gemma4": ("<|channel>thought\n{}\n<channel|>", "{}"),
    "gpt_oss": (ANALYSIS, "<|channel|>final<|message|>{}"),
}
every_model = pytest.mark.parametrize("name", WRITES)
both_vocabularies = pytest.mark.parametrize("marker_tokens", [True, False])


def output(name, thinking, answer):
    return WRITES[name][0].format(thinking) + WRITES[name][1].format(answer)


def call(chat, city="Oslo"):
    return chat.config.formats.calls.write([("sky", {"city": city})])


@every_model
@both_vocabularies
def test_thinking_is_split_from_the_answer_however_the_text_is_cut(name, marker_tokens):
    chat = Chat(name, marker_tokens=marker_tokens, **ON)
    text, expected = output(name, "a <\n\nb", "  So <"), Answer("a <\n\nb", "  So <")
    for at in range(len(text)):
        assert chat.parse([text[:at], text[at:]]) == expected
    assert chat.parse_tokens(chat.tokenizer.encode(text)) == expected


@every_model
def test_thinking_that_is_cut_short_is_all_reasoning(name):
    chat, text = Chat(name, **ON), output(name, "Hm, so", "").partition(", so")[0]
    parser = chat.output.parser()
    parser.feed(text)
    assert parser.thinking
    assert chat.parse(text) == Answer(reasoning="Hm")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gemma4", "gpt_oss"])
def test_a_model_that_does_not_think_keeps_its_whole_answer(name):
    text = " \nTo think, write <think>so</think>."
    assert Chat(name, **OFF).parse(list(text)) == Answer(text=text)


def test_a_marker_in_an_earlier_message_opens_nothing():
    assert Chat("qwen3", messages=user("What is <think>")).parse("A tag") == Answer(text="A tag")


@pytest.mark.parametrize(
    ("name", "prefill", "expected"),
    [
        ("qwen3", "<think>Hm", Answer("a", "b")),
        ("qwen3", "<think>Hm</think>So", Answer(text="a</think>b")),
        ("qwen3_5", "So", Answer(text="a</think>b")),
        ("gpt_oss", "So", Answer(text="a</think>b")),
    ],
)
def test_a_continued_message_goes_on_where_it_stands(name, prefill, expected):
    messages = [*user("Q"), {"role": "assistant", "content": prefill}]
    assert Chat(name, messages=messages, continue_final_message=True).parse("a</think>b") == expected


@pytest.mark.parametrize("name", sorted(WRITES.keys() - {"gpt_oss"}))
def test_a_call_that_is_only_considered_is_no_call(name):
    chat = Chat(name, tools=TOOLS, **ON)
    assert chat.parse(output(name, call(chat), "No")) == Answer(call(chat), "No")
    made = Answer(call(chat, "Rome"), "", [("sky", {"city": "Oslo"})])
    assert chat.parse(WRITES[name][0].format(call(chat, "Rome")) + call(chat)) == made


@every_model
@both_vocabularies
def test_a_grammar_starts_after_free_thinking(name, marker_tokens):
    options = {"marker_tokens": marker_tokens, **ON}
    schema = Chat(name, form={"json": CITY}, **options)
    forced = Chat(name, tools=TOOLS, tool_choice="required", **options)
    strict = Chat(name, tools=[tool("sky", CITY, strict=True)], **options)
    idea = "Rome? " + call(forced, "Rome") + " 🦜"
    assert schema.allows(output(name, idea, OSLO))
    assert schema.parse(output(name, idea, OSLO)) == Answer(idea, OSLO)
    assert not schema.allows(output(name, idea, "Rome"))
    thought = WRITES[name][0].format(idea)
    for chat in (forced, strict):
        assert chat.allows(thought + call(chat))
        assert not chat.allows(thought + call(chat, "Rome"))
        assert not chat.allows(thought.partition("🦜")[0])
    assert strict.allows(output(name, idea, "Rome"))
    assert not forced.allows(output(name, idea, "Rome"))


@every_model
@both_vocabularies
def test_whatever_a_grammar_allows_parses_into_a_bare_answer(name, marker_tokens):
    chat, rng = Chat(name, form={"json": CITY}, marker_tokens=marker_tokens, **ON), random.Random(0)
    answers = [chat.parse_tokens(chat.sample(rng)) for _ in range(15)]
    assert {answer.text for answer in answers} == {OSLO, '{"city": "東京"}'}
    assert any(answer.reasoning for answer in answers)


def test_a_model_cannot_end_inside_the_thinking_before_a_structured_answer():
    chat = Chat("qwen3_5", form={"json": CITY})
    assert not chat.allows("Hm", chat.tokenizer.eos_token, "</think>" + OSLO)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gemma4"])
def test_with_thinking_switched_off_a_grammar_starts_at_once(name):
    chat = Chat(name, form={"json": CITY}, **OFF)
    assert chat.allows(OSLO)
    assert not chat.allows(output(name, "Hm", OSLO))


THOUGHT = output("qwen3", CALL, "No")


@pytest.mark.parametrize(
    ("options", "is_split"),
    [
        ({"model_type": "qwen3"}, False),
        ({"model_type": "qwen3", "always_split": True}, True),
        ({"model_type": "qwen3", "settings": {"reasoning_parser": "auto"}}, True),
        ({"model_type": "llama", "settings": {"reasoning_parser": "deepseek_r1"}}, True),
        ({"model_type": "smollm3"}, True),
        ({"model_type": "smollm3", "always_split": True, "settings": {"reasoning_parser": "none"}}, False),
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_chats_with_a_released_family_keep_raw_tags_unless_a_parser_is_given(options, is_split, tools):
    expected = Answer(CALL, "No") if is_split else Answer(text=THOUGHT)
    assert Chat("qwen3", tools=tools, **options).parse(list(THOUGHT)) == expected


def test_with_raw_tags_a_call_after_the_thinking_is_a_call():
    thought = WRITES["qwen3"][0].format(CALL)
    answer = Chat("qwen3", model_type="qwen3", tools=TOOLS).parse(thought + CALL)
    assert answer == Answer("", thought, [("sky", {"city": "Oslo"})])


def test_with_raw_tags_a_structured_answer_is_still_bare():
    options = {"model_type": "qwen3", "form": {"json": CITY}}
    assert Chat("qwen3_5", **options).parse(output("qwen3_5", "Hm", OSLO)) == Answer("Hm", OSLO)
    unasked, asked = Chat("qwen3", **options), Chat("qwen3", reasoning_effort="low", **options)
    text = output("qwen3", "Hm", OSLO)
    assert (unasked.allows(OSLO), unasked.allows(text)) == (True, False)
    assert (asked.allows(text), asked.parse(text)) == (True, Answer("Hm", OSLO))


def test_an_adapter_that_thinks_unknown_to_its_template_makes_no_call_there():
    assert Chat("qwen", tools=TOOLS).parse(THOUGHT) == Answer(text=THOUGHT)
    assert Chat("qwen", settings={"reasoning_parser": "qwen3"}).parse(THOUGHT) == Answer(CALL, "No")


def test_granites_older_thinking_has_sentences_for_markers():
    chat = Chat("chatml", settings={"reasoning_parser": "granite"})
    assert chat.parse("Here is my thought process:\nHm\n\nHere is my response:\nSo") == Answer("Hm", "So")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            ANALYSIS.format("a") + ANALYSIS.format("b") + "<|channel|>final<|message|>c<|return|>",
            Answer("a\n\nb", "c"),
        ),
        (ANALYSIS.format("a") + "<|channel|>fin", Answer("a")),
        (ANALYSIS.format("a") + "<|channel|>final No header", Answer("a", "No header")),
    ],
)
def test_harmonys_headers_never_reach_the_caller(text, expected):
    assert Chat("gpt_oss").parse(list(text)) == expected


def tool_round(text="", **fields):
    calls = [{"id": "a", "function": {"name": "sky", "arguments": OSLO}}]
    result = {"role": "tool", "tool_call_id": "a", "content": "rain"}
    return [*user("Q"), {"role": "assistant", "content": text, "tool_calls": calls, **fields}, result]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "ministral3", "gemma4", "gpt_oss"])
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("text", ["", "Let me see"])
def test_earlier_thinking_reaches_the_template_under_either_name(name, field, text):
    prompt = Chat(name, messages=tool_round(text, **{field: "Hm"}), tools=TOOLS).prompt
    assert prompt.count(WRITES["qwen3" if name == "qwen3_5" else name][0].format("Hm")) == 1
    assert prompt.index(text) < prompt.index("rain")


def test_gemmas_prompt_opens_the_thinking_after_a_result():
    chat = Chat("gemma4", messages=tool_round(), tools=TOOLS, **ON)
    assert chat.parse("Hm\n<channel|>Rain") == Answer("Hm", "Rain")


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("gpt_oss", ["low", "low", "low", "medium", "high", "high", "high"]),
        ("qwen3_5", [None, "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        ("ministral3", ["none", *["high"] * 6]),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_has(name, given):
    for effort, expected in zip(
        ["none", "minimal", "low", "medium", "high", "xhigh", "max"], given, strict=True
    ):
        prompt = Chat(name, reasoning_effort=effort).prompt
        assert prompt.startswith(f"Effort: {expected}." if expected else "<user>"), effort


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "high"}, True),
        ({"reasoning_effort": "none"}, False),
        (ON, True),
        (OFF | {"reasoning_effort": "high"}, False),
    ],
)
def test_a_request_overrides_the_default_template_variables(options, thinks):
    chat = Chat("qwen3_5", settings={"template_variables": {"enable_thinking": False}}, **options)
    assert chat.prompt.endswith("<assistant><think>\n" if thinks else "</think>\n\n")


def test_documents_reach_the_template():
    template, documents = "{{ documents | tojson }}{{ messages[0].content }}", [{"text": "Rain"}]
    assert Chat(template, documents=documents).prompt == json.dumps(documents) + "Q"
