"""llguidance grammars for answers of a given form, and for tool calls."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from lorakeet.api import limits
from lorakeet.api.bodies import Function, StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.text.tool_calls import ToolCallFormat

# Given free whitespace, a model that is unsure fills its whole answer with it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"


def for_answer(form: StructuredOutputs) -> str:
    return _checked(f"start: {_answer(form)}", "response_format")


def for_calls(functions: Sequence[Function], several: bool) -> str:
    """One call, or several with commas between."""
    start = 'call (", " call)*' if several else "call"
    return _checked(f"start: {start}\ncall: {_call(functions, 'arguments', lambda _: True)}", "tools")


def for_choice(
    functions: Sequence[Function],
    format: ToolCallFormat,
    token_id: Callable[[str], int | None],
    answer: StructuredOutputs | None,
    several: bool,
) -> str:
    """The model chooses between an answer and calls in its own format. Strict tools' schemas then hold."""

    def marker(text: str) -> str:
        return json.dumps(text) if (id := token_id(text)) is None else f"<[{id}]>"

    opening, opening_id = marker(format.opening), token_id(format.opening)
    if format.closing:
        one, between = f'"\\n" call "\\n" {marker(format.closing)}', f'"\\n" {opening}'
    else:
        one, between = "call", json.dumps(format.between)
    calls = f"{one} ({between} {one})*" if several else one
    if format.listed:
        calls = f'" "? "[" {calls} "]"'
    if answer and format.bare:
        message = "response_format: this model's calls have no marker, and cannot be told from an answer"
        raise ApiError(f"{message}. Leave it out, or set tool_choice", "response_format")
    if answer:
        start = f"{_answer(answer)} | {opening} calls"
    elif format.bare:
        start = rf"/\s*[^\s{{\[,;\]](?s:.*)/ | {opening}? calls"
    elif opening_id is not None:
        start = f"<[^{opening_id}]>* ({opening} calls)?"
    else:
        start = f"TEXT | lead calls\nlead[lazy]: TEXT {opening}\nTEXT: {_ANY_TEXT}"
    call = _call(functions, format.arguments, lambda function: function.strict)
    return _checked(f"start: {start}\ncalls: {calls}\ncall: {call}", "tools")


def _answer(form: StructuredOutputs) -> str:
    if form.regex is not None:
        return f"/{regex_to_lark(form.regex)}/"
    if form.choice:
        return " | ".join(json.dumps(each, ensure_ascii=False) for each in form.choice)
    return _json(form.content or {}, "response_format")


def _call(functions: Sequence[Function], key: str, enforced: Callable[[Function], bool]) -> str:
    """Each schema is a grammar of its own, so that its $refs hold."""
    calls = []
    for function in functions:
        head = json.dumps(f'{{"name": "{function.name}", "{key}": ')
        schema = (function.parameters or _NO_ARGUMENTS) if enforced(function) else {}
        calls.append(f'{head} {_json(schema | {"type": "object"}, "tools")} "}}"')
    return " | ".join(calls)


def _json(schema: dict[str, Any], param: str) -> str:
    text = json.dumps(schema | {"x-guidance": _OPTIONS})
    if len(text) > limits.SCHEMA_BYTES:
        raise ApiError(f"{param}: the schema is larger than {limits.SCHEMA_BYTES:,} bytes", param)
    if _depth(schema) > limits.SCHEMA_DEPTH:
        raise ApiError(f"{param}: the schema nests deeper than {limits.SCHEMA_DEPTH} levels", param)
    return f"%json {text}"


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _checked(lark: str, param: str) -> str:
    if len(lark) > 2 * limits.SCHEMA_BYTES:
        raise ApiError(
            f"{param}: the schemas together are larger than {2 * limits.SCHEMA_BYTES:,} bytes", param
        )
    grammar = LLMatcher.grammar_from_lark(lark)
    if problem := LLMatcher.validate_grammar(grammar):
        raise ApiError(f"{param}: the schema cannot be enforced: {problem.splitlines()[0][:500]}", param)
    return grammar
