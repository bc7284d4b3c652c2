"""llguidance grammars for JSON answers and forced tool calls."""

import json
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher

from lorakeet.api import limits
from lorakeet.api.bodies import Function, ResponseFormat
from lorakeet.api.errors import ApiError

# Given free whitespace, a model that is unsure fills its whole answer with it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def for_answer(format: ResponseFormat) -> str:
    schema = format.json_schema.content if format.json_schema else {"type": "object"}
    return _checked(f"start: {_json(schema, 'response_format')}", "response_format")


def for_calls(functions: Sequence[Function], several: bool) -> str:
    """One call, or several with commas between. Each schema is a rule of its own, so its $refs hold."""
    calls = []
    for function in functions:
        head = json.dumps(f'{{"name": "{function.name}", "arguments": ')
        calls.append(
            f'{head} {_json((function.parameters or _NO_ARGUMENTS) | {"type": "object"}, "tools")} "}}"'
        )
    start = 'call (", " call)*' if several else "call"
    return _checked(f"start: {start}\ncall: {' | '.join(calls)}", "tools")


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
