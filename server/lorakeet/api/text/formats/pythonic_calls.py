"""Calls in Python's syntax, with keyword arguments that are literals. Nothing is evaluated.

pythonic    [NAME(KEY="a string", KEY=[1, True]), ...]      at the start, or after <|python_start|>
olmo3       <function_calls>NAME(KEY="a string")</function_calls>      with a line for each call
"""

from dataclasses import dataclass
from typing import Any

from lorakeet.api.text.formats import literals
from lorakeet.api.text.formats.calls import CallFormat, ToolSchema, start_named_call
from lorakeet.api.text.formats.collector import Collector
from lorakeet.api.text.formats.json_calls import as_json
from lorakeet.api.text.formats.lark import Lark, literal
from lorakeet.api.text.formats.scanner import Reading, Scanner


@dataclass(frozen=True, kw_only=True)
class PythonicCalls(CallFormat):
    punctuation = "[],"

    def write_call(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, dict):
            return f"{name}({as_json(arguments)})"
        return f"{name}({', '.join(f'{key}={as_json(value)}' for key, value in arguments.items())})"

    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        if "[" not in before and self.opening not in before:  # An answer may well start with print(x).
            return ""
        if not (yield from start_named_call(scanner, out, "(")):
            return ""
        scanner.skip(1)
        if (yield from scanner.accept("**{")):
            yield from literals.read_members(scanner, out.arguments, "}", keyed=True)
            yield from scanner.expect(")")
        else:
            yield from literals.read_members(scanner, out.arguments, ")", keyed=True)
        return None

    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        if not tool.enforced:
            argument = lark.rule(rf"/[a-zA-Z0-9_]{{1,128}}=/ {lark.json({}, True)}")
            arguments = f'({argument} (", " {argument})*)?'
        elif (fields := tool.fields()) is None:
            arguments = f'"**" {tool.as_json(lark)}'
        else:
            members = [
                (f"{literal(field.name + '=')} {tool.part_as_json(lark, field.schema)}", field.required)
                for field in fields
            ]
            arguments = lark.members(members, ", ")
        return f'{literal(tool.name + "(")} {arguments} ")"'
