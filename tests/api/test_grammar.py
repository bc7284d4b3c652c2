"""What the grammar of a structured answer allows, by llguidance itself."""

import json
import random
from pathlib import Path
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher
from pydantic import UUID4, BaseModel, Field, SecretStr, create_model

from lorakeet.api.errors import ApiError
from tests.support.answers import Chat, tool


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Literal[9] = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


def model_of(annotation):
    return create_model("Answer", value=(annotation, ...), __config__={"extra": "forbid"})


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "annotation",
    [
        Path,
        UUID4,
        bytes,
        SecretStr,
        dict[Literal["a", 'b|c "é'], bool],
        Annotated[Cat | Dog, Field(discriminator="kind")],
    ],
)
def test_pydantic_takes_whatever_the_grammar_of_its_schema_allows(annotation, strict):
    model, rng = model_of(annotation), random.Random(0)
    chat = Chat("chatml", form={"json": model.model_json_schema(), "strict": strict})
    for _ in range(10):
        model.model_validate_json(chat.parse_tokens(chat.sample(rng)).text)


@pytest.mark.parametrize(
    ("schema", "valid", "cause"),
    [
        (model_of(set[str]).model_json_schema()["properties"]["value"], ["a"], "uniqueItems"),
        ({"type": "string", "format": "ipvanyaddress"}, "::1", "ipvanyaddress"),
        ({"type": "string", "not": {"const": "a"}}, "b", "not"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 1, "type": "string"}]}, "ab", "oneOf"),
        ({"type": "string", "pattern": "^(?!a).$"}, "b", "regex"),
        ({"type": "string", "pattern": r"\bb"}, "b", "regex"),
    ],
)
def test_what_cannot_be_enforced_is_left_out_unless_strict(schema, valid, cause):
    schema = {"type": "object", "properties": {"value": schema}}
    lenient = Chat("chatml", form={"json": schema})
    assert lenient.allows(json.dumps({"value": valid}))
    assert not lenient.allows('{"value": 1}')
    forced = Chat("chatml", tools=[tool("f", schema)], tool_choice="required")
    assert forced.allows(json.dumps({"name": "f", "arguments": {"value": valid}}))
    for strict in (
        Chat("chatml", form={"json": schema, "strict": True}),
        Chat("qwen3_5", tools=[tool("f", schema, strict=True)]),
    ):
        assert cause in LLMatcher.validate_grammar(strict.grammar)


def test_a_grammar_grows_no_faster_than_its_schema():
    schema = {"type": "null"}
    for _ in range(20):
        schema = {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": schema}
    chat = Chat("chatml", form={"json": schema})
    assert len(chat.grammar) < 2 * len(json.dumps(schema))
    assert (chat.allows('{"a": {"b": {}}}'), chat.allows('{"a": {"c": {}}}')) == (True, False)


def test_a_property_may_be_named_like_a_keyword():
    properties = {"format": {"const": "path"}, "pattern": {"type": "string", "pattern": r"^\\b$"}}
    chat = Chat("chatml", form={"json": {"properties": properties, "required": list(properties)}})
    assert chat.allows(json.dumps({"format": "path", "pattern": "\\b"}))
    assert not chat.allows(json.dumps({"format": "path", "pattern": "a"}))


SQL = """
    root ::= select_statement

    select_statement ::= "SELECT " column " from t"  # a comment
    column ::= "col_1"
             | "col_2"
"""
SUM = 'root ::= Term ("+" Term)*\nTerm ::= term | "(" root ")"\nterm ::= [0-9]+'
LARK = '?sum: NUMBER ("+" NUMBER)*\n%import common.INT -> NUMBER\n%ignore " "'


@pytest.mark.parametrize(
    ("grammar", "allowed", "refused"),
    [
        (SQL, ["SELECT col_2 from t"], ["SELECT col_3 from t", "SELECT col_1"]),
        ("\ufeff" + SQL.lstrip().replace("\n", "\r\n"), ["SELECT col_1 from t"], [""]),
        (SUM, ["1+(22+(3))"], ["(1", "1+"]),
        ('root ::= word "x"\nword ::= [a-z]+', ["abx", "xx"], ["x", "ab"]),
        (
            r'root ::= "\u00e9\x41\"#\n" [^\]/a-c-]{1, 2} (| "!") .',
            ['éA"#\nd東!\n', 'éA"#\n&.'],
            ['éA"#\n-.'],
        ),
        ('start: "a" | "b" start', ["bba"], ["b"]),
        ('\n    start: item+\n    item: "a"  // a comment', ["aa"], ["b"]),
        (LARK, ["1 + 22"], ["1 +"]),
    ],
)
def test_a_grammar_is_ebnf_or_lark(grammar, allowed, refused):
    plain, thinking = (Chat(template, form={"grammar": grammar}) for template in ("chatml", "qwen3_5"))
    for text in allowed + refused:
        assert plain.allows(text) == thinking.allows("Hm\n</think>\n\n", text) == (text in allowed), text


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "it has no rule"),
        ('main ::= "a"', "no rule named root"),
        ("root ::= a", "root uses a, which is not defined"),
        ('root ::= "a"\nroot ::= "b"', "line 2 defines root again"),
        ('root ::= a\na ::= "b', "line 2 cannot be read"),
        (r'root ::= "\ud800"', "is not a character"),
    ],
)
def test_a_broken_grammar_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(ApiError, match=cause):
        Chat("chatml", form={"grammar": grammar})
