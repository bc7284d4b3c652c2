"""Parses one choice's text, as it arrives, into reasoning, text and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lorakeet.api import limits
from lorakeet.api.text.formats.collector import Collector, ParameterTypes
from lorakeet.api.text.formats.reasoning import Expected, ReasoningFormat, Start
from lorakeet.api.text.formats.scanner import Scanner
from lorakeet.api.text.pieces import Piece


@dataclass(frozen=True)
class OutputFormat:
    """How to parse the answers to one request. It can be pickled."""

    reasoning: ReasoningFormat
    expected: Expected
    tools: Mapping[str, ParameterTypes] = field(default_factory=dict)
    max_calls: int = limits.TOOLS

    @property
    def markers(self) -> frozenset[str]:
        """The special tokens that the parser must see, whatever `skip_special_tokens` says."""
        calls = self.expected.calls
        return frozenset([*self.reasoning.markers, *(calls.markers if calls else ())])

    def parser(self) -> "OutputParser":
        return OutputParser(self)


class OutputParser:
    """Its pieces, joined, do not depend on how the text is cut."""

    def __init__(self, format: OutputFormat) -> None:
        self._scanner = Scanner()
        self._out = Collector(format.tools, format.max_calls)
        self._out.thinking = format.expected.start is Start.THINKING
        self._reading = format.reasoning.read(self._scanner, self._out, format.expected)

    @property
    def thinking(self) -> bool:
        """Whether the text so far ends inside the thinking."""
        return self._out.thinking

    @property
    def called(self) -> bool:
        """After the last text: whether there are calls, and none was cut short."""
        return self._out.calls > 0 and not self._out.broken_call

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        """Returns the pieces that later text can no longer change. None has empty text."""
        self._scanner.add(text, last)
        next(self._reading, None)
        return self._out.take()
