"""Parses one choice's text, as it arrives, into reasoning, text and tool calls."""

from dataclasses import dataclass

from lorakeet.api import limits
from lorakeet.api.text.pieces import Arguments, CallStart, Piece, Text
from lorakeet.api.text.tool_calls import ToolCallFormat, ToolCallParser


@dataclass(frozen=True)
class OutputFormat:
    """How to parse the answers to one request. It can be pickled. The default takes everything as text."""

    call_format: ToolCallFormat | None = None
    tools: frozenset[str] = frozenset()
    max_calls: int = limits.TOOLS

    @property
    def markers(self) -> frozenset[str]:
        """The special tokens that the parser must see, whatever `skip_special_tokens` says."""
        return frozenset([self.call_format.opening] if self.call_format else [])

    def parser(self) -> "OutputParser":
        return OutputParser(self)


class OutputParser:
    def __init__(self, format: OutputFormat) -> None:
        self.thinking = False
        """Whether the text so far ends inside the thinking."""
        self._calls = format.call_format and ToolCallParser(
            format.call_format, format.tools, format.max_calls
        )

    @property
    def called(self) -> bool:
        """Whether there are calls, and none was cut short."""
        return bool(self._calls and self._calls.calls and not self._calls._depth)

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        """Returns the pieces that later text can no longer change. None has empty text."""
        if not self._calls:
            return [Text(text)] if text else []
        content, deltas = self._calls.feed(text, last)
        pieces: list[Piece] = [Text(content)] if content else []
        for delta in deltas:
            if delta.name:
                pieces.append(CallStart(delta.index, delta.name))
            pieces.append(Arguments(delta.index, delta.arguments))
        return pieces
