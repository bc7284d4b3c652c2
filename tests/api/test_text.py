"""Stop strings and tool calls in streamed text."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.api.text.stop_strings import StopStringMatcher
from lorakeet.api.text.tool_calls import FORMATS, ToolCallParser

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_is_streamed_up_to_the_first_stop_string_as_early_as_possible(pieces, stops):
    matcher, seen, passed = StopStringMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        text, stop, rest = matcher.feed(piece)
        passed += text
        if stop:
            assert passed + stop + rest == seen
            assert stop in stops
            assert not any(each in (passed + stop)[:-1] for each in stops)
            return
        starts = [at for at in range(len(seen)) if any(each.startswith(seen[at:]) for each in stops)]
        assert passed == seen[: min(starts, default=len(seen))]
        assert not any(each in seen for each in stops)


def parse(format, pieces):
    parser, content, calls = ToolCallParser(FORMATS[format], {"f", "g"}, max_calls=8), "", []
    for number, piece in enumerate([*pieces, ""]):
        text, parts = parser.feed(piece, last=number == len(pieces))
        content += text
        for part in parts:
            if part.name:
                calls.append([part.name, ""])
            calls[part.index][1] += part.arguments
    return content, calls


F, G = r'{"a": {"b": "}\\\"{"}}', "{}"
BOTH = [["f", F], ["g", G]]


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (
            "hermes",
            f'So <tool_call>\n{{"name": "f", "arguments": {F}}}\n</tool_call>\n'
            f'<tool_call>{{"name":"g","arguments":{G}}}</tool_call>',
            "So ",
            BOTH,
        ),
        ("hermes", f'<tool_call>{{"arguments": {F}, "name": "f"}}</tool_call>\nDone.', "Done.", BOTH[:1]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ', "", [["f", '{"a": ']]),
        (
            "mistral",
            f'[TOOL_CALLS] [{{"name": "f", "arguments": {F}, "id": "x"}}, {{"name": "g"}}]',
            "",
            BOTH,
        ),
        ("mistral", f'[TOOL_CALLS][{{"name": "f", "arguments": {json.dumps(F)}}}]', "", BOTH[:1]),
        ("llama3_json", f' {{"name": "f", "parameters": {F}}}; {{"name": "g", "parameters": {G}}}', "", BOTH),
        (
            "llama3_json",
            f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {F}}}',
            "",
            BOTH[:1],
        ),
    ],
)
def test_calls_are_parsed_however_the_text_is_chunked(format, text, content, calls):
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert parse(format, pieces) == (content, calls)


def test_arguments_are_streamed_before_the_call_ends():
    _, (part,) = ToolCallParser(FORMATS["hermes"], {"f"}, 1).feed(
        '<tool_call>{"name": "f", "arguments": {"a', False
    )
    assert (part.name, part.arguments) == ("f", '{"a')


NO_CALL = [
    "<tool_call>",
    "</tool_call>",
    "<tool",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    '{"name": "other", "arguments": {}}',
    *'{}[]"\\, x',
]


@seeded
@given(st.sampled_from(list(FORMATS)), st.lists(st.sampled_from(NO_CALL)))
def test_text_that_is_not_a_call_is_returned_whole_as_content(format, pieces):
    assert parse(format, pieces) == ("".join(pieces), [])
