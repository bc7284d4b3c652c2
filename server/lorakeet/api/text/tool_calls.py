"""Reads tool calls out of a model's text as it arrives.

Every format is JSON objects with a name and arguments, between markers and separators:

    hermes (Qwen)   <tool_call>{"name": ..., "arguments": {...}}</tool_call>
    llama3_json     {"name": ..., "parameters": {...}}; ...     at the start, or after <|python_tag|>
    mistral         [TOOL_CALLS][{"name": ..., "arguments": {...}}, ...]

Text that turns out not to be a call to one of the request's tools is returned as content, in full.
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

    def write(self, calls: list[str]) -> str:
        """Puts JSON objects between the markers and separators that a model of this format writes."""
        if self.closing:
            return "\n".join(f"{self.opening}\n{call}\n{self.closing}" for call in calls)
        text = self.between.join(calls)
        return ("" if self.bare else self.opening) + (f"[{text}]" if self.listed else text)


FORMATS = {
    "hermes": ToolCallFormat("<tool_call>", "</tool_call>"),
    "llama3_json": ToolCallFormat("<|python_tag|>", bare=True, arguments="parameters", between="; "),
    "mistral": ToolCallFormat("[TOOL_CALLS]", listed=True),
}
FORCED = ToolCallFormat(bare=True)
"""The format that the grammar imposes on any model when `tool_choice` forces a call."""

_START_OF_CALL = {
    # Some templates' instructions have a backslash and an n where a newline was meant.
    "hermes": re.compile(r"<tool_call>(\s|\\n)*\{\s*[\"']"),
    "mistral": re.compile(r"\[TOOL_CALLS\]\s*\[\s*\{"),
    "llama3_json": re.compile(r'\{"name": "\w+", "parameters": \{'),
}
_CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_MAX_SEPARATOR_LENGTH = 256


def detect_format(prompt: str) -> str | None:
    """The format of the calls, or of an example call, in a rendered prompt. None if we cannot parse it."""
    return next((name for name, pattern in _START_OF_CALL.items() if pattern.search(prompt)), None)


@dataclass
class ToolCallDelta:
    index: int
    name: str | None
    """Set in the first delta of each call."""
    arguments: str


class ToolCallParser:
    """A streaming parser, whose result does not depend on how the text is split into chunks."""

    def __init__(self, format: ToolCallFormat, tools: Collection[str], max_calls: int) -> None:
        """Calls after the first `max_calls` are dropped."""
        self.calls = 0
        self._tools = tools
        self._max_calls = max_calls
        self._opening_matcher = StopStringMatcher([format.opening] if format.opening else [])
        self._markers = [marker for marker in (format.opening, format.closing) if marker]
        self._separator = re.compile(
            "(?:{})*".format("|".join([*map(re.escape, self._markers), r"[\s\[\],;]"]))
        )
        self._in_text = not format.bare
        self._after_call = False
        self._gap = ""
        self._object: list[str] = []
        self._depth = 0
        self._in_string = self._escaped = self._is_call = self._in_arguments = False
        self._content: list[str] = []
        self._deltas: list[ToolCallDelta] = []

    def feed(self, text: str, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the content and the tool call deltas that later text can no longer change."""
        for character in text:
            self._read(character)
        if last:
            if self._depth and not self._is_call:
                self._content += [self._gap, *self._object]
            elif not self._depth:
                self._content += [self._unused_separator(), self._opening_matcher.held]
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, [delta for delta in deltas if delta.index < self._max_calls]

    def _read(self, character: str) -> None:
        if self._depth:
            self._read_object(character)
        elif self._in_text:
            content, marker, _ = self._opening_matcher.feed(character)
            self._content.append(content)
            if marker:
                self._in_text, self._gap = False, marker
        elif character == "{" and self._separator.fullmatch(self._gap):
            self._object, self._depth, self._is_call = [character], 1, False
        elif self._may_be_separator(self._gap + character):
            self._gap += character
        else:
            self._back_to_text(self._unused_separator())
            self._read(character)

    def _may_be_separator(self, text: str) -> bool:
        starts = [marker[:length] for marker in self._markers for length in range(len(marker))]
        return len(text) <= _MAX_SEPARATOR_LENGTH and any(
            text.endswith(start) and self._separator.fullmatch(text.removesuffix(start))
            for start in starts or [""]
        )

    def _unused_separator(self) -> str:
        """Markers and separators after a call belong to it. Those that led to no call are content."""
        separator = self._separator.match(self._gap)
        return self._gap[separator.end() :] if separator and self._after_call else self._gap

    def _back_to_text(self, content: str) -> None:
        self._content.append(content)
        self._in_text, self._after_call, self._gap = True, False, ""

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
            head = len(self._object) < _MAX_SEPARATOR_LENGTH and _CALL_HEAD.fullmatch("".join(self._object))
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
        if not self._is_call and (call := self._parse_whole_call(text)):
            self._start_call(*call)
        if self._is_call:
            self._after_call, self._gap = True, ""
        else:
            self._back_to_text(self._gap + text)

    def _parse_whole_call(self, text: str) -> tuple[str, str] | None:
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
        self._deltas.append(ToolCallDelta(self.calls, name, arguments))
        self.calls += 1
        self._is_call = True

    def _add_arguments(self, text: str) -> None:
        if not self._deltas:
            self._deltas.append(ToolCallDelta(self.calls - 1, None, ""))
        self._deltas[-1].arguments += text
