"""Gemma 4's calls: <|tool_call>call:NAME{KEY:<|"|>a string<|"|>,KEY:[1,true]}<tool_call|>"""

from dataclasses import dataclass
from typing import Any

from lorakeet.api.text import schemas
from lorakeet.api.text.formats import literals
from lorakeet.api.text.formats.calls import CallFormat, ToolSchema, start_named_call
from lorakeet.api.text.formats.collector import Collector
from lorakeet.api.text.formats.json_calls import as_json
from lorakeet.api.text.formats.lark import Lark, either, literal
from lorakeet.api.text.formats.literals import GEMMA_QUOTE
from lorakeet.api.text.formats.scanner import Reading, Scanner

_CALL = "call:"
_MAX_DEPTH = 6
"""A grammar has JSON below this depth, which also ends the recursion of a schema that holds itself."""


@dataclass(frozen=True, kw_only=True)
class GemmaCalls(CallFormat):
    inner_markers = (GEMMA_QUOTE,)
    stop_markers = ("<|tool_response>",)

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{_CALL}{name}{_write(arguments)}"

    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        word = yield from scanner.accept(_CALL)
        if not word:
            return ""
        if not (yield from start_named_call(scanner, out, "{")):
            return word
        yield from literals.read_value(scanner, out.arguments)
        return None

    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        grammar = _Grammar(lark, tool)
        if not tool.enforced:
            arguments = grammar.any_object()
        elif (fields := tool.fields()) is None:
            arguments = tool.as_json(lark)
        else:
            arguments = grammar.object(fields, depth=0)
        return f"{literal(_CALL + tool.name)} {arguments}"


def _write(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return f"{GEMMA_QUOTE}{value}{GEMMA_QUOTE}" if isinstance(value, str) else as_json(value)


class _Grammar:
    """Gemma's syntax for plain objects, lists and strings, and JSON's for what has other constraints."""

    def __init__(self, lark: Lark, tool: ToolSchema) -> None:
        self._lark = lark
        self._tool = tool
        self._quote = lark.marker(GEMMA_QUOTE)
        self._string = f"{self._quote} {lark.through(GEMMA_QUOTE)}"
        self._rules: dict[tuple[int, int], str] = {}

    def object(self, fields: list[schemas.Field], depth: int) -> str:
        # The template sorts keys, so that is the order in which the model has learnt to write them.
        members = [
            (f"{literal(field.name + ':')} {self._value(field.schema, depth + 1)}", field.required)
            for field in sorted(fields, key=lambda field: field.name.lower())
        ]
        return f'"{{" {self._lark.members(members, ",")} "}}"'

    def any_object(self) -> str:
        lark = self._lark
        value = scalar = lark.rule(
            f"{self._string} | {lark.json({'type': ['number', 'boolean', 'null']}, True)}"
        )
        for _ in range(_MAX_DEPTH):
            member = lark.rule(rf"/[a-zA-Z0-9_.$-]{{1,128}}:/ {value}")
            whole = lark.rule(f'"{{" ({member} ("," {member})*)? "}}"')
            value = lark.rule(f"{scalar} | {whole} | {_list_of(value)}")
        return whole

    def _value(self, schema: Any, depth: int) -> str:
        root = self._tool.parameters
        key = (
            id(schemas.resolved(schema, root) or None),
            depth,
        )  # A definition is written once for each depth.
        if key not in self._rules:
            members = [self._alternative(each, depth) for each in schemas.alternatives(schema, root)]
            self._rules[key] = self._lark.rule(either(members))
        return self._rules[key]

    def _alternative(self, schema: schemas.Schema, depth: int) -> str:
        if schemas.is_just(schema, "string"):
            return self._string
        if (values := schemas.strings_of(schema)) and not any(GEMMA_QUOTE in value for value in values):
            return f"{self._quote} {either(map(literal, values))} {self._quote}"
        if depth < _MAX_DEPTH and (fields := schemas.fields(schema)) is not None:
            return self.object(fields, depth)
        is_list = schemas.keywords(schema) == {"type", "items"} and schema["type"] == "array"
        if depth < _MAX_DEPTH and is_list and isinstance(schema["items"], dict):
            return _list_of(self._value(schema["items"], depth + 1))
        return self._tool.part_as_json(self._lark, schema)


def _list_of(item: str) -> str:
    return f'"[" ({item} ("," {item})*)? "]"'
