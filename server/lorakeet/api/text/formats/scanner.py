"""Lets a streaming parser be written as if it had the whole text.

A parser is a generator. Each of the scanner's methods suspends it until there is enough text to be sure of
the result, so no result depends on how the text was cut. Nothing is read twice, apart from a look ahead of at
most MAX_LOOKAHEAD characters. So the time is linear in the text, whatever the model writes.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
"""Yields when it needs more text."""
Sink = Callable[[str], object]

MAX_LOOKAHEAD = 256
SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text breaks off, or breaks its format's syntax."""


def discard(text: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False

    def add(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def skip(self, count: int) -> None:
        """For characters that were peeked at."""
        self._at += count

    def peek(self, run: re.Pattern[str]) -> Reading[tuple[str, str]]:
        """The run of characters that a pattern such as `[a-z]*` matches here, and the character after it.

        That character is empty at the end of the text, and after a run of MAX_LOOKAHEAD.
        """
        while True:
            found = run.match(self._text, self._at, self._at + MAX_LOOKAHEAD)
            assert found
            if len(found[0]) == MAX_LOOKAHEAD:
                return found[0], ""
            if found.end() < len(self._text) or self._ended:
                return found[0], self._text[found.end() : found.end() + 1]
            yield

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        text, _ = yield from self.peek(run)
        self.skip(len(text))
        return text

    def accept(self, *literals: str) -> Reading[str]:
        """Consumes and returns the first of the literals that comes next, or else returns ""."""
        for literal in literals:
            while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
                if self._ended or not literal.startswith(ahead):
                    break
                yield
            else:
                self.skip(len(literal))
                return literal
        return ""

    def expect(self, *literals: str) -> Reading[str]:
        """Like `accept`, after any whitespace. Raises MalformedError if none comes."""
        yield from self.take(SPACE)
        if found := (yield from self.accept(*literals)):
            return found
        raise MalformedError

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Streams text to `sink` up to the first marker, which it consumes and returns. At the end, ""."""
        whole, whole_or_begun = _patterns(markers)
        while True:
            found = (whole if self._ended else whole_or_begun).search(self._text, self._at)
            end = found.start() if found else len(self._text)
            if end > self._at:
                sink(self._text[self._at : end])
                self._at = end
            if found and not found.lastgroup:
                self._at = found.end()
                return found[0]
            if self._ended:
                return ""
            yield


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """The second also finds the start of a marker at the end of the text, as the group `begun`."""
    never = "(?!)"
    whole = "|".join(map(re.escape, markers)) or never
    starts = sorted({re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))})
    return re.compile(whole), re.compile(rf"(?P<begun>{'|'.join(starts) or never})\Z|{whole}")
