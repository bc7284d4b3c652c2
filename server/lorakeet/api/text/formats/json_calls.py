"""Calls whose arguments are JSON, which is passed on as the model wrote it.

hermes          <tool_call>{"name": ..., "arguments": {...}}</tool_call>
llama3_json     {"name": ..., "parameters": {...}}; ...     at the start, or after <|python_tag|>
granite         <|tool_call|>[{"name": ..., "arguments": {...}}, ...]
mistral         [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]     or [TOOL_CALLS]NAME[ARGS]{...}
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from lorakeet.api.text.formats.calls import TOOL_NAME, CallFormat, ToolSchema, start_named_call
from lorakeet.api.text.formats.collector import Collector
from lorakeet.api.text.formats.lark import Lark, literal
from lorakeet.api.text.formats.scanner import MalformedError, Reading, Scanner, Sink, discard

_UP_TO_A_BRACE = re.compile(r"[^{}]*")
_HEAD = re.compile(r'\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_ARGS, _CALL_ID = "[ARGS]", "[CALL_ID]"


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def copy_object(scanner: Scanner, sink: Sink) -> Reading[bool]:
    """The rest of a JSON object, after its opening brace. Returns whether it ended."""
    depth, in_string = 1, False
    while depth:
        mark = yield from scanner.until(('"', "\\") if in_string else ('"', "{", "}"), sink)
        if mark == "\\":
            mark += yield from scanner.accept('"', "\\")
        if not mark:
            return False
        sink(mark)
        in_string ^= mark == '"'
        depth += (mark == "{") - (mark == "}")
    return True


def read_json_arguments(scanner: Scanner, out: Collector) -> Reading[None]:
    out.arguments((yield from scanner.expect("{")))
    if not (yield from copy_object(scanner, out.arguments)):
        raise MalformedError


class _WholeCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


def _parse_whole_call(text: str) -> tuple[str, str] | None:
    """For a call that could not be streamed: its keys are in another order, or it has no arguments."""
    try:
        call = msgspec.json.decode(text, type=_WholeCall)
        arguments = bytes(call.arguments or call.parameters).decode()
        if arguments.startswith('"'):
            arguments = msgspec.json.decode(arguments, type=str)
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return None
    return call.name, arguments


@dataclass(frozen=True, kw_only=True)
class JsonCalls(CallFormat):
    arguments_key: str = "arguments"

    punctuation = "[],;"

    @property
    def resembles_json(self) -> bool:
        return self.bare

    def write_call(self, name: str, arguments: Any) -> str:
        return as_json({"name": name, self.arguments_key: arguments})

    def example(self) -> str:
        return self._enclose([f'{{"name": NAME, "{self.arguments_key}": {{...}}}}'])

    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        if not (yield from scanner.accept("{")):
            return ""
        head, brace = yield from scanner.peek(_UP_TO_A_BRACE)
        if brace == "{" and (named := _HEAD.fullmatch(head)) and named[1] in out.tools:
            scanner.skip(len(head))
            out.start_call(named[1])
            yield from read_json_arguments(scanner, out)
            yield from copy_object(scanner, discard)
            return None
        parts = ["{"]
        yield from copy_object(scanner, parts.append)
        text = "".join(parts)
        if not (call := _parse_whole_call(text)) or call[0] not in out.tools:
            return text
        out.start_call(call[0])
        out.arguments(call[1])
        return None

    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        head = literal(f'{{"name": "{tool.name}", "{self.arguments_key}": ')
        return f'{head} {tool.as_json(lark)} "}}"'


@dataclass(frozen=True, kw_only=True)
class MistralCalls(JsonCalls):
    """Reads both of Mistral's forms. Models write the second if their vocabulary has [ARGS]."""

    opening: str = "[TOOL_CALLS]"

    inner_markers = (_ARGS, _CALL_ID)

    def write_call(self, name: str, arguments: Any) -> str:
        return super().write_call(name, arguments) if self.listed else f"{name}{_ARGS}{as_json(arguments)}"

    def example(self) -> str:
        return super().example() if self.listed else CallFormat.example(self)

    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        if not (yield from start_named_call(scanner, out, "[", "{")):
            return (yield from super().read_call(scanner, out, before))
        if (yield from scanner.accept(_CALL_ID)):
            yield from scanner.take(TOOL_NAME)
        yield from scanner.accept(_ARGS)
        yield from read_json_arguments(scanner, out)
        return None

    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        if self.listed:
            return super().call_grammar(lark, tool)
        return f"{literal(tool.name)} {lark.marker(_ARGS)} {tool.as_json(lark)}"
