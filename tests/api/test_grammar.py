"""What a model that chooses among strict tools may write, in each format, by llguidance itself."""

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from lorakeet.api.bodies import Function, StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.text.grammar import for_choice
from lorakeet.api.text.tool_calls import FORMATS, ToolCallParser
from tests.api.script import CITY
from tests.support import tiny

FUNCTIONS = [Function(name="sky", parameters=CITY, strict=True), Function(name="loose", parameters=CITY)]
JSON_MODE = StructuredOutputs(json={"type": "object"})


def written(format, *calls):
    key = "parameters" if format == "llama3_json" else "arguments"
    objects = [f'{{"name": "{name}", "{key}": {{"city": "{city}"}}}}' for name, city in calls]
    return {
        "hermes": "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects),
        "llama3_json": "; ".join(objects),
        "mistral": f"[TOOL_CALLS][{', '.join(objects)}]",
    }[format]


@pytest.fixture(params=["text", "tokens"])
def allows(request):
    """Markers are plain text in some vocabularies, and tokens of their own in others."""
    tokenizer = tiny.byte_tokenizer()
    if request.param == "tokens":
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
        tokenizer.add_tokens(["<|python_tag|>", "[TOOL_CALLS]"], special_tokens=True)
    vocabulary = from_tokenizer(tokenizer)

    def allows(format, text, answer=None, several=True):
        token_id = tokenizer.backend_tokenizer.token_to_id
        grammar = for_choice(FUNCTIONS, FORMATS[format], token_id, answer, several)
        matcher = LLMatcher(vocabulary, grammar, log_level=0)
        for token in [*tokenizer.encode(text), tokenizer.eos_token_id]:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    return allows


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_may_talk_or_call_but_not_break_a_strict_schema(allows, format):
    good = written(format, ("sky", "Oslo"), ("loose", "Atlantis"))
    assert allows(format, "Just words, <b> and [1] {too}.\n🦜")
    assert allows(format, good)
    assert not allows(format, good, several=False)
    assert allows(format, written(format, ("sky", "Oslo")), several=False)
    assert not allows(format, written(format, ("sky", "Atlantis")))
    assert not allows(format, written(format, ("other", "Oslo")))
    content, parts = ToolCallParser(FORMATS[format], {"sky", "loose"}, 8).feed(good, last=True)
    assert (content, [part.name for part in parts]) == ("", ["sky", "loose"])


@pytest.mark.parametrize("format", ["hermes", "mistral"])
def test_words_may_come_before_a_call(allows, format):
    assert allows(format, "Let me see.\n" + written(format, ("sky", "東京")))
    assert not allows(format, "Let me see.\n" + written(format, ("sky", "Atlantis")))


@pytest.mark.parametrize("format", ["hermes", "mistral"])
def test_with_a_response_format_a_model_answers_in_it_or_calls(allows, format):
    assert allows(format, '{"a": 1}', JSON_MODE)
    assert allows(format, written(format, ("sky", "Oslo")), JSON_MODE)
    assert not allows(format, "Just words", JSON_MODE)


def test_a_response_format_is_refused_where_it_could_not_be_told_from_a_call(allows):
    with pytest.raises(ApiError, match="cannot be told"):
        allows("llama3_json", "{}", JSON_MODE)
