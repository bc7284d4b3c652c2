"""Reads tool calls out of a model's text as it arrives.

Every format is JSON objects with a name and arguments, between some glue:

    hermes (Qwen)   <tool_call>{"name": ..., "arguments": {...}}</tool_call>
    llama3_json     {"name": ..., "parameters": {...}}; ...     at the start, or after <|python_tag|>
    mistral         [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]

What turns out not to be a call to one of the request's tools is content, and none of it is lost.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from lorakeet.api.text.stop_strings import StopStringMatcher


@dataclass(frozen=True)
class ToolCallFormat:
    opening: str = ""
    closing: str = ""
    bare: bool = False
    """Whether an answer may start with a call and no `opening`."""
    arguments: str = "arguments"
    between: str = ", "
    listed: bool = False
    """Whether the calls are a JSON list."""


FORMATS = {
    "hermes": ToolCallFormat("<tool_call>", "</tool_call>"),
    "llama3_json": ToolCallFormat("<|python_tag|>", bare=True, arguments="parameters", between="; "),
    "mistral": ToolCallFormat("[TOOL_CALLS]", listed=True),
}
FORCED = ToolCallFormat(bare=True)
"""What `grammar.for_calls` makes any model write."""

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_LONGEST_GLUE = 256


def format_of(template: str) -> str | None:
    """The format that a chat template writes earlier calls in, if it is one of ours."""
    if "<tool_call>" in template and "<function=" not in template:
        return "hermes"
    if "[TOOL_CALLS]" in template and "[ARGS]" not in template:
        return "mistral"
    if "ipython" in template and '"parameters"' in template:
        return "llama3_json"
    return None


@dataclass
class ToolCallDelta:
    index: int
    name: str | None
    """Set in the first part of each call."""
    arguments: str


class ToolCallParser:
    """The outcome does not depend on where the text was cut."""

    def __init__(self, format: ToolCallFormat, tools: Collection[str], most: int) -> None:
        """Calls past the `most` are dropped."""
        self.calls = 0
        self._tools = tools
        self._most = most
        self._finder = StopStringMatcher([format.opening] if format.opening else [])
        self._markers = [marker for marker in (format.opening, format.closing) if marker]
        self._glue = re.compile("(?:{})*".format("|".join([*map(re.escape, self._markers), r"[\s\[\],;]"])))
        self._in_text = not format.bare
        self._after_call = False
        self._between = ""
        self._object: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = self._named = self._in_arguments = False
        self._content: list[str] = []
        self._parts: list[ToolCallDelta] = []

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the content, and the parts of calls, that have become certain."""
        for character in text:
            self._read(character)
        if last:
            if self._depth and not self._named:
                self._content += [self._between, *self._object]
            elif not self._depth:
                self._content += [self._unused_glue(), self._finder.held]
        content, parts = "".join(self._content), self._parts
        self._content, self._parts = [], []
        return content, [part for part in parts if part.index < self._most]

    def _read(self, character: str) -> None:
        if self._depth:
            self._read_object(character)
        elif self._in_text:
            content, marker, _ = self._finder.feed(character)
            self._content.append(content)
            if marker:
                self._in_text, self._between = False, marker
        elif character == "{" and self._glue.fullmatch(self._between):
            self._object, self._depth, self._named = [character], 1, False
        elif self._may_be_glue(self._between + character):
            self._between += character
        else:
            self._back_to_text(self._unused_glue())
            self._read(character)

    def _may_be_glue(self, text: str) -> bool:
        starts = [marker[:length] for marker in self._markers for length in range(len(marker))]
        return len(text) <= _LONGEST_GLUE and any(
            text.endswith(start) and self._glue.fullmatch(text.removesuffix(start))
            for start in starts or [""]
        )

    def _unused_glue(self) -> str:
        """Glue that follows a call belongs to it. Glue that led to nothing is content."""
        glue = self._glue.match(self._between)
        return self._between[glue.end() :] if glue and self._after_call else self._between

    def _back_to_text(self, content: str) -> None:
        self._content.append(content)
        self._in_text, self._after_call, self._between = True, False, ""

    def _read_object(self, character: str) -> None:
        self._object.append(character)
        if self._in_arguments:
            self._add_arguments(character)
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self._in_string = True
        elif character == "{":
            self._depth += 1
            head = len(self._object) < _LONGEST_GLUE and _HEAD.fullmatch("".join(self._object))
            if head and head[1] in self._tools:
                self._start_call(head[1], "{")
                self._in_arguments = True
        elif character == "}":
            self._depth -= 1
            self._in_arguments &= self._depth > 1
            if not self._depth:
                self._end_object()

    def _end_object(self) -> None:
        text = "".join(self._object)
        if not self._named and (call := self._whole_call(text)):
            self._start_call(*call)
        if self._named:
            self._after_call, self._between = True, ""
        else:
            self._back_to_text(self._between + text)

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        """For a call that could not be streamed: its keys are in another order, or it has no arguments."""
        try:
            fields = json.loads(text)
            arguments = fields.get("arguments", fields.get("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return None
        name = fields.get("name")
        if isinstance(name, str) and name in self._tools and isinstance(arguments, dict):
            return name, json.dumps(arguments)
        return None

    def _start_call(self, name: str, arguments: str) -> None:
        self._parts.append(ToolCallDelta(self.calls, name, arguments))
        self.calls += 1
        self._named = True

    def _add_arguments(self, text: str) -> None:
        if not self._parts:
            self._parts.append(ToolCallDelta(self.calls - 1, None, ""))
        self._parts[-1].arguments += text
