"""Tool calls in every format: how they are read, and what a grammar lets a model write."""

import json
import random
import sys
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from lorakeet.api.errors import ApiError
from lorakeet.api.text.formats.names import REASONING_PARSERS, TOOL_PARSERS
from lorakeet.api.text.formats.registry import CALL_FORMATS, REASONING_FORMATS
from lorakeet.api.text.pieces import Arguments, CallStart
from tests.api.script import CITY
from tests.support.answers import ADDED_TOKENS, SPECIAL_TOKENS, Answer, Chat, tool

TEMPLATE_OF = {
    "hermes": "qwen3",
    "qwen3_xml": "qwen3_5",
    "llama3_json": "llama3_1",
    "mistral": "mistral_nemo",
    "mistral_args": "ministral3",
    "granite": "granite3_3",
    "phi4_mini_json": "phi4_mini",
    "gemma4": "gemma4",
    "pythonic": "llama3_2_pythonic",
    "olmo3": "olmo3",
    "harmony": "gpt_oss",
}
TYPED = {
    "type": "object",
    "properties": {
        "s": {"type": "string"},
        "i": {"type": "integer"},
        "b": {"type": "boolean"},
        "o": {"$ref": "#/$defs/o"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
    },
    "$defs": {"o": {"type": "object"}},
}
TOOLS = [tool("f", TYPED), tool("g")]
ARGUMENTS = {"s": ' 1 }\\"{\n東京\n', "i": -3, "b": True, "o": {"k": [1.5, None, {"a b": "'"}], "e": {}}}
BOTH = [("f", ARGUMENTS), ("g", {})]
every_format = pytest.mark.parametrize("format", CALL_FORMATS)
both_vocabularies = pytest.mark.parametrize("marker_tokens", [True, False])


def chat(format, tools=TOOLS, **options):
    settings = {"tool_parser": format} if format == "phi4_mini_json" else {}
    kwargs = {"enable_thinking": False}
    made = Chat(TEMPLATE_OF[format], tools=tools, settings=settings, chat_template_kwargs=kwargs, **options)
    assert made.config.formats.calls == CALL_FORMATS[format]
    return made


def said(format, text):
    return f"<|channel|>final<|message|>{text}" if format == "harmony" else text


def xml(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


F = json.dumps(ARGUMENTS)
G = [("g", {})]
EXAMPLES = [
    (
        "hermes",
        f'So <tool_call>\n{{"name": "f", "arguments": {F}}}\n</tool_call>\n'
        '<tool_call>{"name":"g","arguments":{}}</tool_call>',
        Answer(text="So ", calls=BOTH),
    ),
    (
        "hermes",
        f'<tool_call>{{"arguments": {F}, "name": "f"}}</tool_call>\nDone.',
        Answer("", "Done.", BOTH[:1]),
    ),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ', Answer(calls=[("f", '{"a": ')], broken=True)),
    (
        "hermes",
        '<tool_call>{"name": "g"}</tool_call>\n<tool_call>{"a": 1}',
        Answer("", '<tool_call>{"a": 1}', G),
    ),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "f", "arguments": {F}, "id": "x"}}, {{"name": "g"}}]',
        Answer(calls=BOTH),
    ),
    ("mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {json.dumps(F)}}}]', Answer(calls=BOTH[:1])),
    ("mistral_args", f"So[TOOL_CALLS]f[ARGS]{F}[TOOL_CALLS]g[CALL_ID]a1[ARGS]{{}}", Answer("", "So", BOTH)),
    (
        "llama3_json",
        f' {{"name": "f", "parameters": {F}}}; {{"name": "g", "parameters": {{}}}}',
        Answer(calls=BOTH),
    ),
    (
        "llama3_json",
        f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {F}}}',
        Answer(calls=BOTH[:1]),
    ),
    ("granite", '<|tool_call|>[{"arguments": {}, "name": "g"}]', Answer(calls=G)),
    ("phi4_mini_json", 'functools[{"name": "g", "arguments": {}}]', Answer(calls=G)),
    ("phi4_mini_json", "import functools, os", Answer(text="import functools, os")),
    ("qwen3_xml", "So\n\n" + xml("f", **ARGUMENTS) + "\n" + xml("g"), Answer("", "So\n\n", BOTH)),
    (
        "qwen3_xml",
        "<tool_call><function=f><parameter=i>1</parameter></function>",
        Answer(calls=[("f", {"i": 1})]),
    ),
    (
        "qwen3_xml",
        "<tool_call>\n<function=f>\n<parameter=s>\nab",
        Answer(calls=[("f", '{"s": "ab')], broken=True),
    ),
    (
        "gemma4",
        'So<|tool_call>call:f{o:{a:[1,None,<|"|>x:"\\,}<|"|>],<|"|>b c<|"|>:false}}<tool_call|>'
        "<|tool_call>call:g{}<tool_call|>",
        Answer("", "So", [("f", {"o": {"a": [1, None, 'x:"\\,}'], "b c": False}}), *G]),
    ),
    (
        "pythonic",
        r"""[f(s='it\'s \x41\u00e9\U0001f99c\d\n', o={'a': (1, True, None,), "b": -.5},"""
        """ t='''a'b'''), g( )]""",
        Answer(
            calls=[("f", {"s": "it's Aé🦜\\d\n", "o": {"a": [1, True, None], "b": -0.5}, "t": "a'b"}), *G]
        ),
    ),
    ("pythonic", "<|python_start|>[g()]<|python_end|>", Answer(calls=G)),
    ("pythonic", "g() is [g()]", Answer(text="g() is [g()]")),
    ("pythonic", "[f(s=exit())]", Answer("", "())]", [("f", '{"s": ')], broken=True)),
    (
        "olmo3",
        'So <function_calls>f(b=true, s="")\ng()</function_calls>',
        Answer("", "So ", [("f", {"b": True, "s": ""}), *G]),
    ),
    (
        "harmony",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>So<|end|>"
        f"<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{F}",
        Answer("Hm", "So", BOTH[:1]),
    ),
    ("harmony", " to=functions.g<|channel|>commentary json<|message|>{}<|call|>", Answer(calls=G)),
    ("harmony", "<|channel|>analysis to=python code<|message|>g()<|call|>", Answer(reasoning="g()")),
]


def test_each_of_vllms_names_has_a_format():
    assert set(TOOL_PARSERS.values()) <= CALL_FORMATS.keys()
    assert set(REASONING_PARSERS.values()) <= REASONING_FORMATS.keys()


@pytest.mark.parametrize(("format", "text", "expected"), EXAMPLES)
def test_calls_are_parsed_however_the_text_is_cut(format, text, expected):
    made = chat(format)
    for chunks in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert made.parse(chunks) == expected
    assert made.parse_tokens(made.tokenizer.encode(text)) == expected


@every_format
def test_calls_written_for_a_prompt_are_read_back(format):
    text = CALL_FORMATS[format].write(BOTH)
    assert chat(format).parse(text) == Answer(calls=BOTH)
    assert chat(format, parallel_tool_calls=False).parse(text) == Answer(calls=BOTH[:1])


@every_format
def test_a_string_argument_is_streamed_before_it_ends(format):
    text = CALL_FORMATS[format].write([("f", {"s": "one two"})]).partition(" two")[0]
    assert chat(format).output.parser().feed(text) == [CallStart(0, "f"), Arguments(0, '{"s": "one')]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("s", text, text) for text in ("123", "null", '"quoted"', "", "\n  a\n", "<b>&amp;</b>")),
        ("i", " 12 ", 12),
        ("i", "twelve", "twelve"),
        ("b", "False", False),
        ("o", '{"a": [1]} and more', '{"a": [1]} and more'),
        ("o", '{"a": "</parameter>", "b": "x</parameter>"}', {"a": "</parameter>", "b": "x</parameter>"}),
        ("maybe", "None", None),
        *(("maybe", text, text) for text in ("none", "12", "true", "[1]")),
        ("either", "12", 12),
        *(("either", text, text) for text in ("007", "1.5", "12 monkeys")),
        ("unknown", "[1, 2]", [1, 2]),
        ("unknown", "Oslo", "Oslo"),
    ],
)
def test_xml_values_get_their_types_from_the_schema(key, text, value):
    call = xml("f", **{key: text})
    for chunks in (call, list(call)):
        assert json.dumps(chat("qwen3_xml").parse(chunks).calls) == json.dumps([("f", {key: value})])


FRAGMENTS = [*ADDED_TOKENS, *SPECIAL_TOKENS, "<tool", "<|python_start|>", "functools", *'{}[]()"\\,;:= x\n']


@pytest.mark.parametrize("format", sorted(CALL_FORMATS.keys() - {"harmony"}))
def test_text_that_calls_none_of_the_tools_is_returned_whole(format):
    rng, made = random.Random(format), chat(format)
    fragments = [each for each in FRAGMENTS if each not in made.output.reasoning.markers]
    fragments += [CALL_FORMATS[format].write([("other", {"a": 1})])] * 8
    for _ in range(200):
        chunks = rng.choices(fragments, k=rng.randint(0, 12))
        assert made.parse(chunks) == Answer(text="".join(chunks))


def damaged(rng, text):
    for _ in range(rng.randint(0, 3)):
        at = rng.randint(0, len(text))
        insertion = rng.choice(["", rng.choice(FRAGMENTS), rng.choice(" \n[1") * rng.randint(250, 260)])
        text = text[:at] + insertion + text[at + rng.choice([0, 0, 1, 20, 1000]) :]
    return text


@every_format
@pytest.mark.parametrize("reasoning_parser", ["auto", "none"])
def test_the_stream_equals_the_whole_for_any_output(format, reasoning_parser):
    rng = random.Random(format)
    settings = {"reasoning_parser": reasoning_parser} | ({"tool_parser": format} if "phi" in format else {})
    made = Chat(TEMPLATE_OF[format], tools=TOOLS, settings=settings)
    texts = [text for name, text, _ in EXAMPLES if name == format] + [CALL_FORMATS[format].write(BOTH)]
    opening, closing = made.output.reasoning.markers[:2]
    kinds = set()
    for _ in range(150):
        thinking = rng.choice(["", f"{opening}\n{rng.choice(texts)}\n\n{closing}\n\n", closing])
        text = damaged(rng, thinking + "".join(rng.choices(texts, k=rng.randint(1, 2))))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([1, 10, len(text)])))
        whole = made.parse(text)
        assert made.parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]) == whole
        kinds.add("broken" if whole.broken else "calls" if whole.calls else "text")
    assert kinds == {"broken", "calls", "text"}


def work_for_each_token(made, head, token, count):
    """Python's function calls are a measure of time that no other program disturbs."""
    parser, work = made.output.parser(), []

    def profile(*_):
        work[-1] += 1

    parser.feed(head)
    for last in [False] * count + [True]:
        work.append(0)
        sys.setprofile(profile)
        parser.feed(token, last)
        sys.setprofile(None)
    return work


@pytest.mark.parametrize("format", ["hermes", "qwen3_xml", "gemma4", "pythonic", "harmony"])
def test_the_work_for_a_token_does_not_grow_with_the_answer(format):
    made, call = chat(format), CALL_FORMATS[format].write([("f", {"o": [7]})])
    for head in ("", call.partition("f")[0], call.partition("7")[0]):
        for unit in ("1, ", "[[[", "\n\n\n", '{"a', CALL_FORMATS[format].opening or "<|start|>"):
            work = work_for_each_token(made, head, unit * 5, count=80)
            assert max(work[40:]) <= max(work[:40]) + 50, (head, unit)


class Node(BaseModel, extra="forbid"):
    label: Literal["a", "b"] | None
    children: list["Node"] = Field(max_length=1)


class Place(BaseModel, extra="forbid"):
    name: str
    tags: list[str] = []
    Height: int | None = Field(default=None, ge=3, le=9)


class Trip(BaseModel, extra="forbid"):
    note: str | None = None
    place: Place
    kind: Literal["1", "two words"]
    code: str = Field(pattern="^[0-9]{2}$")
    size: Literal[5] | Literal["6"] = 5
    flag: bool = False
    tree: Node | None = None


SCHEMAS = {
    "trip": Trip.model_json_schema(),
    "trip.tree": Node.model_json_schema(),
    "union": {
        "anyOf": [
            {"properties": {k: {"const": 1}}, "required": [k], "additionalProperties": False} for k in "ab"
        ]
    },
    "odd": {
        "properties": {"a=b>": {"$ref": "#/properties/c"}, "c": {"type": "null"}},
        "additionalProperties": False,
    },
    "nothing": {"type": "object", "properties": {}, "additionalProperties": False},
}


@every_format
@both_vocabularies
def test_whatever_a_required_call_may_be_parses_into_valid_arguments(format, marker_tokens):
    tools = [tool(name, schema) for name, schema in SCHEMAS.items()]
    made, rng = chat(format, tools, tool_choice="required", marker_tokens=marker_tokens), random.Random(0)
    called = set()
    for _ in range(12):
        ids = made.sample(rng)
        answer = made.parse_tokens(ids)
        assert (answer.text, answer.broken, bool(answer.calls)) == ("", False, True), made.tokenizer.decode(
            ids
        )
        for name, arguments in answer.calls:
            jsonschema.validate(arguments, SCHEMAS[name] | {"type": "object"})
            called.add(name)
    assert len(called) >= 2


def written(format, *calls):
    return CALL_FORMATS[format].write([(name, {"city": city}) for name, city in calls])


CHOICE = [tool("sky", CITY, strict=True), tool("loose", CITY)]


@every_format
@both_vocabularies
def test_a_forced_call_is_in_the_models_own_format(format, marker_tokens):
    made = chat(format, CHOICE, tool_choice=tool("loose"), marker_tokens=marker_tokens)
    assert made.allows(written(format, ("loose", "東京")))
    assert not made.allows(written(format, ("loose", "Atlantis")))
    assert not made.allows(written(format, ("sky", "Oslo")))
    assert not made.allows(written(format, ("loose", "Oslo"), ("loose", "Oslo")))
    assert not made.allows(said(format, "Just words"))


@every_format
@both_vocabularies
def test_a_model_may_talk_or_call_but_not_break_a_strict_schema(format, marker_tokens):
    made = chat(format, CHOICE, marker_tokens=marker_tokens)
    assert made.allows(said(format, "Just words, <b> and [1] {too}.\n🦜"))
    assert made.allows(written(format, ("sky", "Oslo")))
    assert made.allows(CALL_FORMATS[format].write([("loose", ARGUMENTS | {"o": {"k": [1, "a"]}})]))
    assert not made.allows(written(format, ("sky", "Atlantis")))
    assert not made.allows(written(format, ("other", "Oslo")))
    two = written(format, ("sky", "Oslo"), ("loose", "Atlantis"))
    assert made.allows(two) == (format != "harmony")
    assert not chat(format, CHOICE, marker_tokens=marker_tokens, parallel_tool_calls=False).allows(two)


@pytest.mark.parametrize(
    "format", [name for name, each in CALL_FORMATS.items() if each.opening and not each.bare]
)
@both_vocabularies
def test_words_may_come_before_a_call_whose_marker_may_be_spelled_out(format, marker_tokens):
    made = chat(format, CHOICE, marker_tokens=marker_tokens)
    for city in ("東京", "Atlantis"):
        call = written(format, ("sky", city))
        assert (
            made.allows("Let me see.\n" + call) == made.allows("So" + call[:2], call[2:]) == (city == "東京")
        )


@pytest.mark.parametrize("format", sorted(CALL_FORMATS.keys() - {"llama3_json"}))
@both_vocabularies
def test_with_a_response_format_a_model_answers_in_it_or_calls(format, marker_tokens):
    made = chat(format, CHOICE, form={"json": {}}, marker_tokens=marker_tokens)
    assert made.allows(written(format, ("sky", "Oslo")))
    assert not made.allows(said(format, "Just words"))
    for answer in ('{"a": 1}', "[1]"):
        assert made.allows(said(format, answer))
        assert made.parse(said(format, answer)) == Answer(text=answer)


def test_a_call_quoted_in_a_structured_answer_is_text():
    answer = json.dumps({"example": "<tool_call><function=g></function>"})
    assert chat("qwen3_xml", form={"json": {}}).parse(answer) == Answer(text=answer)


def test_a_response_format_is_refused_where_it_could_not_be_told_from_a_call():
    with pytest.raises(ApiError, match="cannot be told"):
        chat("llama3_json", form={"json": {}})


def test_with_no_tool_parser_only_a_forced_call_is_a_call():
    options, text = {"tools": CHOICE, "settings": {"tool_parser": "none"}}, written("hermes", ("sky", "Oslo"))
    free, forced = Chat("qwen", **options), Chat("qwen", tool_choice="required", **options)
    assert (free.grammar, free.parse(text)) == (None, Answer(text=text))
    assert forced.parse(text) == Answer(calls=[("sky", {"city": "Oslo"})])


@pytest.mark.parametrize(("format", "marker"), [("harmony", "<|call|>"), ("gemma4", "<|tool_response>")])
def test_a_model_stops_where_it_hands_over_to_a_tool(format, marker):
    made = chat(format)
    assert made.tokenizer.convert_tokens_to_ids(marker) in made.config.stop_tokens
    assert made.tokenizer.convert_tokens_to_ids("<|end|>") not in made.config.stop_tokens
