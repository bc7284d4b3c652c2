"""Writes grammars for structured answers and tool calls, in llguidance's Lark syntax.

This only builds text. `engine/structured` compiles it, in processes where a crash hurts nobody else.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from lorakeet.api import limits
from lorakeet.api.bodies import Function, StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.text.tool_calls import ToolCallFormat

# If any whitespace is allowed, an uncertain model fills its whole answer with it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_TEXT = "/(?s:.*)/"

# In a Lark regex, a slash and a line break must be escaped.
_REGEX_PART = re.compile(r"\\.|[/\n\r\t]", re.DOTALL)
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_REGEX_ESCAPES |= {f"\\{character}": escape for character, escape in _REGEX_ESCAPES.items()}

_LARGEST_BOUND = 9 * 10**18
"""llguidance holds a bound as a float and then as an int64, which the limits of an int64 overflow."""
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_SIZE_BOUNDS = ("maxLength", "maxItems")
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


def for_answer(form: StructuredOutputs) -> str:
    return _check_size(f"start: {_answer(form)}", "response_format")


def for_calls(functions: Sequence[Function], several: bool) -> str:
    """One call, or several with commas between."""
    start = 'call (", " call)*' if several else "call"
    return _check_size(f"start: {start}\ncall: {_call(functions, 'arguments', lambda _: True)}", "tools")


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
    return _check_size(f"start: {start}\ncalls: {calls}\ncall: {call}", "tools")


def _answer(form: StructuredOutputs) -> str:
    if form.regex is not None:
        escaped = _REGEX_PART.sub(lambda part: _REGEX_ESCAPES.get(part[0], part[0]), form.regex)
        return f"/{escaped}/" if escaped else '""'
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
    if len(_compact(schema).encode()) > limits.SCHEMA_BYTES:
        raise ApiError(f"{param}: the schema is larger than {limits.SCHEMA_BYTES:,} bytes", param)
    if _depth(schema) > limits.SCHEMA_DEPTH:
        raise ApiError(f"{param}: the schema nests deeper than {limits.SCHEMA_DEPTH} levels", param)
    return f"%json {_compact(_narrow_bounds(schema) | {'x-guidance': _OPTIONS})}"


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _narrow_bounds(schema: Any) -> Any:
    """Moves huge bounds inward, so whatever the result allows is valid under the original schema."""
    if isinstance(schema, list):
        return [_narrow_bounds(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if key in _SCHEMA_MAPS and isinstance(value, dict):
            result[key] = {name: _narrow_bounds(each) for name, each in value.items()}
        elif key in _LOWER_BOUNDS and isinstance(value, int | float):
            result[key] = max(value, -_LARGEST_BOUND)
        elif key in _UPPER_BOUNDS and isinstance(value, int | float):
            result[key] = min(value, _LARGEST_BOUND)
        elif key in _SIZE_BOUNDS and isinstance(value, int):
            result[key] = min(value, 2**31 - 1)
        else:
            result[key] = value if key in ("const", "enum") else _narrow_bounds(value)
    return result


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _check_size(lark: str, param: str) -> str:
    if len(lark.encode()) > 2 * limits.SCHEMA_BYTES:
        raise ApiError(
            f"{param}: the schemas or choices together are larger than {2 * limits.SCHEMA_BYTES:,} bytes",
            param,
        )
    return lark
