"""Text in pieces: stop strings, tool calls and the bytes of tokens."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from lorakeet.api.text.loading import Tokenizers
from lorakeet.api.text.stop_strings import StopStringMatcher
from lorakeet.api.text.tool_calls import FORMATS, ToolCallParser, format_of

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@seeded
@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_text_is_passed_on_up_to_the_first_stop_and_as_soon_as_is_safe(pieces, stops):
    finder, seen, passed = StopStringMatcher(stops), "", ""
    for piece in pieces:
        seen += piece
        text, stop, rest = finder.feed(piece)
        passed += text
        if stop:
            assert passed + stop + rest == seen
            assert stop in stops
            assert not any(each in (passed + stop)[:-1] for each in stops)
            return
        starts = [at for at in range(len(seen)) if any(each.startswith(seen[at:]) for each in stops)]
        assert passed == seen[: min(starts, default=len(seen))]
        assert not any(each in seen for each in stops)


def read(format, pieces):
    reader, content, calls = ToolCallParser(FORMATS[format], {"f", "g"}, most=8), "", []
    for number, piece in enumerate([*pieces, ""]):
        text, parts = reader.feed(piece, last=number == len(pieces))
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
def test_calls_are_read_wherever_the_text_is_cut(format, text, content, calls):
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert read(format, pieces) == (content, calls)


def test_arguments_are_passed_on_before_the_call_ends():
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
def test_what_is_no_call_is_content_to_the_last_character(format, pieces):
    assert read(format, pieces) == ("".join(pieces), [])


@pytest.mark.parametrize(
    ("template", "format"),
    [
        ("{{ '<tool_call>' + call | tojson }}", "hermes"),
        ("{{ '<tool_call><function=' + call.name }}", None),
        ("{{ '[TOOL_CALLS][' }}", "mistral"),
        ("""{{ '"parameters": ' }}{% if role == 'ipython' %}{% endif %}""", "llama3_json"),
        ("{{ message.content }}", None),
    ],
)
def test_a_template_shows_its_format_for_calls(template, format):
    assert format_of(template) == format


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "é", "▁a"]
    LlamaTokenizer({token: id for id, token in enumerate(tokens)}, [("▁", "a")]).save_pretrained(tmp_path)
    tokenizer = Tokenizers(tmp_path).base
    ids = [1, *tokenizer.encode("a é🦜 a", add_special_tokens=False), 9999]
    assert b"".join(tokenizer.pieces[id] for id in ids).decode() == "<s> a é🦜 a"
    assert b"".join(tokenizer.without_special()[id] for id in ids).decode() == " a é🦜 a"
    assert tokenizer.without_special(keep="<s>")[1] == b"<s>"
