"""What all formats of tool calls share: finding calls among text, and a grammar for a run of them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from lorakeet.api.text import schemas
from lorakeet.api.text.formats.collector import Collector, ParameterTypes
from lorakeet.api.text.formats.lark import ANY_TEXT, Lark, either, literal
from lorakeet.api.text.formats.scanner import MAX_LOOKAHEAD, MalformedError, Reading, Scanner
from lorakeet.api.text.schemas import Schema

TOOL_NAME = re.compile(r"[\w.-]*")
_NOT_A_BARE_CALL = r"(\s*[^\s{\[,;\]](?s:.*))?"


def start_named_call(scanner: Scanner, out: Collector, *delimiters: str) -> Reading[str]:
    """Starts a call if a tool's name and a delimiter come next, and returns the name, or else "".

    Only the name is consumed.
    """
    name, after = yield from scanner.peek(TOOL_NAME)
    if name not in out.tools or after not in delimiters:
        return ""
    scanner.skip(len(name))
    out.start_call(name)
    return name


@dataclass(frozen=True)
class ToolSchema:
    name: str
    parameters: Schema
    strict: bool
    enforced: bool
    """Whether a grammar holds the arguments to `parameters`. If not, it allows any."""

    def as_json(self, lark: Lark) -> str:
        return lark.json((self.parameters if self.enforced else {}) | {"type": "object"}, self.strict)

    def fields(self) -> list[schemas.Field] | None:
        """None if a grammar cannot take the parameters one by one. The model then writes them as JSON."""
        whole = self.parameters | {"type": "object"}
        return schemas.fields(whole) if schemas.can_be_split(whole) else None

    def part_as_json(self, lark: Lark, part: object) -> str:
        return lark.json(schemas.standalone(part, self.parameters), self.strict)


@dataclass(frozen=True, kw_only=True)
class CallFormat(ABC):
    opening: str = ""
    closing: str = ""
    between: str = ", "
    """Between two calls."""
    each_marked: bool = False
    """Whether each call stands between markers of its own."""
    padding: str = ""
    """Between a call and its markers."""
    listed: bool = False
    """Whether the calls stand in square brackets."""
    bare: bool = False
    """Whether an answer may start with a call and no `opening`."""

    inner_markers: ClassVar[tuple[str, ...]] = ()
    stop_markers: ClassVar[tuple[str, ...]] = ()
    """Tokens with which the model hands over to a tool."""
    punctuation: ClassVar[str] = ""
    """What may stand around calls, besides markers and whitespace."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (self.opening, self.closing, *self.inner_markers) if marker)

    @property
    def resembles_json(self) -> bool:
        """Whether a call cannot be told from an answer that is JSON."""
        return False

    def parameter_types(self, tool: ToolSchema) -> ParameterTypes:
        return {}

    # Writing, for templates that cannot show calls themselves.

    @abstractmethod
    def write_call(self, name: str, arguments: Any) -> str:
        """Without the markers around it."""

    def example(self) -> str:
        return self._enclose([self.write_call("NAME", {"KEY": "VALUE"})])

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return self._enclose([self.write_call(*call) for call in calls])

    def _enclose(self, calls: list[str]) -> str:
        if self.each_marked:
            pad = self.padding
            return self.between.join(f"{self.opening}{pad}{call}{pad}{self.closing}" for call in calls)
        text = f"[{self.between.join(calls)}]" if self.listed else self.between.join(calls)
        return text if self.bare else f"{self.opening}{text}{self.closing}"

    # Reading.

    @abstractmethod
    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        """Returns None after a call, or else the text that it consumed. `before` is the punctuation before.

        Raises MalformedError, but only once it has started the call.
        """

    def read(
        self, scanner: Scanner, out: Collector, *, after_text: bool, ends: tuple[str, ...]
    ) -> Reading[None]:
        """Reads an answer. What turns out not to be a call to one of the request's tools is text, in full.

        `after_text` is whether a call may follow text. `ends` are markers that are dropped from the text.
        """
        openings = (self.opening,) if self.opening else ()
        if (opening := (yield from scanner.accept(*openings))) or self.bare:
            yield from self._read_run(scanner, out, opening)
        markers = (*openings, *ends) if after_text else ends
        while marker := (yield from scanner.until(markers, out.text)):
            if marker == self.opening:
                yield from self._read_run(scanner, out, marker)

    def _read_run(self, scanner: Scanner, out: Collector, gap: str) -> Reading[None]:
        """Calls with only markers and punctuation between them. `gap` is what has been read of those."""
        around = (*filter(None, (self.opening, self.closing)), *self.punctuation, *" \n\r\t")
        after_call = False
        while True:
            while len(gap) < MAX_LOOKAHEAD and (found := (yield from scanner.accept(*around))):
                gap += found
            try:
                text = yield from self.read_call(scanner, out, self.opening if after_call else gap)
            except MalformedError:
                out.break_call()
                return
            if text is not None:
                # What follows a call belongs to it, up to the marker of another.
                if after_call:
                    gap = "".join(gap.partition(self.opening)[1:]) if self.opening else ""
                out.text(gap + text)
                return
            after_call, gap = True, ""

    # Grammars.

    @abstractmethod
    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        """Without the markers around it."""

    def grammar(self, lark: Lark, tools: Sequence[ToolSchema], *, several: bool, free_text: bool) -> str:
        """One call, or `several`. With `free_text`, the model may talk first, or only talk."""
        call = lark.rule(either(self.call_grammar(lark, tool) for tool in tools))
        opening, closing = (lark.marker(each) if each else "" for each in (self.opening, self.closing))
        between = literal(self.between)
        if self.each_marked:
            call = f"{literal(self.padding)} {call} {literal(self.padding)} {closing}"
            between, closing = f"{between} {opening}", ""
        run = f"{call} ({between} {call})*" if several else call
        if self.listed:
            run = f'"[" {run} "]"' if self.bare else f'" "? "[" {run} "]"'
        opened = lark.rule(f"{run} {closing}")
        ways = [run] if self.bare else []
        if free_text:
            pattern = _NOT_A_BARE_CALL if self.bare else ANY_TEXT
            ways += [lark.free_text(self.opening, pattern), f"{lark.through(self.opening, pattern)} {opened}"]
        elif opening:
            ways.append(f"{opening} {opened}")
        return either(ways)
