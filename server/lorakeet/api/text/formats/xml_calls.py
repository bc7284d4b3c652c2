"""Qwen's XML calls. A string stands bare, so only the schema can say whether 123 is one.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import re
from dataclasses import dataclass
from typing import Any

from lorakeet.api.text import schemas
from lorakeet.api.text.formats import literals
from lorakeet.api.text.formats.calls import CallFormat, ToolSchema, start_named_call
from lorakeet.api.text.formats.collector import Collector, ParameterTypes
from lorakeet.api.text.formats.json_calls import as_json, read_json_arguments
from lorakeet.api.text.formats.lark import Lark, either, literal
from lorakeet.api.text.formats.scanner import SPACE, MalformedError, Reading, Scanner, Sink

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_KEY = re.compile(r"[^>\n]*")
_TYPE_BY_START = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


@dataclass(frozen=True, kw_only=True)
class XmlCalls(CallFormat):
    inner_markers = (_FUNCTION, _FUNCTION_END, _PARAMETER, _PARAMETER_END)

    def parameter_types(self, tool: ToolSchema) -> ParameterTypes:
        types = schemas.parameter_types(tool.parameters)
        for field in (tool.enforced and tool.fields()) or []:
            if _bare_values(field, tool) is None:
                types[field.name] -= {"string"}  # The grammar has its strings in quotes.
        return types

    def write_call(self, name: str, arguments: Any) -> str:
        lines = [f"{_FUNCTION}{name}>"]
        for key, value in arguments.items() if isinstance(arguments, dict) else [("value", arguments)]:
            lines += [
                f"{_PARAMETER}{key}>",
                value if isinstance(value, str) else as_json(value),
                _PARAMETER_END,
            ]
        return "\n".join([*lines, _FUNCTION_END])

    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        tag = yield from scanner.accept(_FUNCTION)
        if not tag:
            return ""
        name = yield from start_named_call(scanner, out, ">")
        if not name:
            return tag
        scanner.skip(1)
        if (yield from scanner.peek(SPACE))[1] == "{":
            yield from read_json_arguments(scanner, out)
            yield from scanner.expect(_FUNCTION_END)
            return None
        out.arguments("{")
        separator = ""
        while (yield from scanner.expect(_PARAMETER, _FUNCTION_END, self.closing)) == _PARAMETER:
            key = yield from scanner.take(_KEY)
            yield from scanner.expect(">")
            yield from scanner.accept("\n")
            out.arguments(f"{separator}{as_json(key)}: ")
            separator = ", "
            yield from _Value(out.tools[name].get(key, schemas.ANY_TYPE), out.arguments).read(scanner)
        out.arguments("}")
        return None

    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        if not tool.enforced:
            parameters = rf'({literal(_PARAMETER)} /[^>\n]{{1,128}}>\n/ {lark.through(_PARAMETER_END)} "\n")*'
        elif (fields := tool.fields()) is None:
            parameters = rf'{tool.as_json(lark)} "\n"'
        else:
            parameters = lark.members(
                [(_parameter(lark, field, tool), field.required) for field in fields], ""
            )
        head = literal(f"{_FUNCTION}{tool.name}>\n")
        return f"{head} {parameters} {literal(_FUNCTION_END)}"


def _bare_values(field: schemas.Field, tool: ToolSchema) -> list[str] | None:
    """The values that a string parameter can have without quotes, or [] for any. None if it needs JSON."""
    members = schemas.alternatives(field.schema, tool.parameters)
    strings = [each for each in members if not schemas.is_just(each, "null")]
    if len(strings) != 1:
        return None
    if schemas.is_just(strings[0], "string"):
        return []
    values = schemas.strings_of(strings[0])
    if values is None or any(_PARAMETER_END in value for value in values):
        return None
    return values + ["null"] * (len(members) > 1)


def _parameter(lark: Lark, field: schemas.Field, tool: ToolSchema) -> str:
    end = f"\n{_PARAMETER_END}"
    if (values := _bare_values(field, tool)) is None:
        value = f"{tool.part_as_json(lark, field.schema)} {literal(end)}"
    else:
        value = either(literal(each + end) for each in values) if values else lark.through(_PARAMETER_END)
    head = literal(f"{_PARAMETER}{field.name}>\n")
    return rf'{head} {value} "\n"'


class _Value:
    """Gives a parameter's text its type. It is read as a literal, as it comes, while it may be one."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._held: list[str] = []
        self._json: list[str] = []
        self._in_quotes = False
        self._scanner = Scanner()
        self._literal: Reading[None] | None = self._read_literal()
        if types == {"string"}:
            self._become_string()

    def read(self, scanner: Scanner) -> Reading[None]:
        """Up to the end of the parameter. A quoted string inside the value may hold that tag."""
        while end := (yield from scanner.until((f"\n{_PARAMETER_END}", _PARAMETER_END), self._add)):
            if end == _PARAMETER_END and self._is_in_quotes():
                self._add(end)
                continue
            self._advance("", last=True)
            self._sink("".join(self._json) if self._literal else '"')
            return
        raise MalformedError

    def _is_in_quotes(self) -> bool:
        if not self._literal or "string" in self._types:
            return False
        # A last quote is not read until it is known whether two more follow.
        return self._in_quotes or bool(
            self._held and self._held[-1].endswith('"') and self._json[-1:] != ['"']
        )

    def _add(self, text: str) -> None:
        self._held.append(text)
        self._advance(text, last=False)

    def _add_json(self, text: str) -> None:
        self._json.append(text)
        self._in_quotes ^= text == '"'

    def _advance(self, text: str, last: bool) -> None:
        if self._literal:
            self._scanner.add(text, last)
            try:
                next(self._literal, None)
            except MalformedError:
                self._become_string()
        if not self._literal:
            self._sink(literals.escaped("".join(self._held)))
            self._held.clear()

    def _become_string(self) -> None:
        self._literal = None
        self._sink('"')

    def _read_literal(self) -> Reading[None]:
        yield from literals.read_value(self._scanner, self._add_json)
        yield from self._scanner.until((), _only_space)
        if "string" in self._types and not self._fits():
            raise MalformedError

    def _fits(self) -> bool:
        first = self._json[0]
        if kind := _TYPE_BY_START.get(first[0]):
            return kind != "string" and kind in self._types
        if first != "".join(self._held).strip():  # 007 may be a name
            return False
        return "number" in self._types or ("integer" in self._types and first.lstrip("-").isdigit())


def _only_space(text: str) -> None:
    if not text.isspace():
        raise MalformedError
