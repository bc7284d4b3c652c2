"""Where a format's reader puts what it finds."""

from collections.abc import Mapping

from lorakeet.api.text.pieces import Arguments, CallStart, Piece, Reasoning, Text

ParameterTypes = Mapping[str, frozenset[str]]
"""The JSON types that each parameter of a tool may have, for formats whose text does not show them."""

_JOINED_CHARACTERS = 4096
"""Neighbours of one kind are joined up to this length. Without a limit, that would take quadratic time."""


class Collector:
    def __init__(self, tools: Mapping[str, ParameterTypes], max_calls: int) -> None:
        """Calls after the first `max_calls` are dropped."""
        self.tools = tools
        self.thinking = False
        self.calls = 0
        self.broken_call = False
        self._pieces: list[Piece] = []
        self._max_calls = max_calls
        self._dropping = False

    def text(self, text: str) -> None:
        if text:
            self._add(Text(text))

    def reasoning(self, text: str) -> None:
        if text:
            self._add(Reasoning(text))

    def start_call(self, name: str) -> None:
        self._dropping = self.calls == self._max_calls
        if not self._dropping:
            self._pieces.append(CallStart(self.calls, name))
            self.calls += 1

    def arguments(self, text: str) -> None:
        if text and not self._dropping:
            self._add(Arguments(self.calls - 1, text))

    def break_call(self) -> None:
        """The latest call's arguments were cut short, or are not in their format."""
        self.broken_call |= not self._dropping

    def take(self) -> list[Piece]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _add(self, piece: Text | Reasoning | Arguments) -> None:
        last = self._pieces[-1] if self._pieces else None
        if isinstance(last, type(piece)) and len(last.text) < _JOINED_CHARACTERS:
            last.text += piece.text
        else:
            self._pieces.append(piece)
