"""Thinking that stands between two markers, at the start of an answer."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from lorakeet.api.text.formats.calls import CallFormat
from lorakeet.api.text.formats.collector import Collector
from lorakeet.api.text.formats.lark import NOTHING, Lark, either, literal
from lorakeet.api.text.formats.scanner import SPACE, Reading, Scanner, Sink

_NEWLINES = re.compile(r"\n*")


class Start(Enum):
    """Where the prompt leaves the model."""

    FREE = auto()
    """It may think first."""
    THINKING = auto()
    THOUGHT = auto()
    """The template has closed the thinking, to switch it off. Some models think all the same."""
    ANSWERING = auto()


@dataclass(frozen=True, kw_only=True)
class Expected:
    """What the answers to one request may hold."""

    start: Start = Start.ANSWERING
    split: bool = True
    """If false, the thinking is text, with its markers."""
    calls: CallFormat | None = None
    calls_after_text: bool = True


class ReasoningFormat(ABC):
    is_optional: ClassVar[bool] = True
    """Whether a model can answer without any of the markers."""

    efforts: ClassVar[tuple[str, ...] | None] = None
    """The values of `reasoning_effort` that the models know, where their template takes any."""

    @property
    @abstractmethod
    def markers(self) -> tuple[str, ...]: ...

    @abstractmethod
    def start(self, prompt: str, prefill: str) -> Start:
        """`prefill` is the text of a last message that the model is to continue."""

    @abstractmethod
    def read(self, scanner: Scanner, out: Collector, expected: Expected) -> Reading[None]:
        """Reads a whole output."""

    @abstractmethod
    def grammar(self, lark: Lark, start: Start, answer: str | None, calls: str | None) -> str:
        """Free thinking, and then either of the two expressions."""


@dataclass(frozen=True)
class TaggedReasoning(ReasoningFormat):
    opening: str
    closing: str
    label: str = ""
    """A word after `opening` that is no part of the thinking."""
    answer_tags: tuple[str, ...] = ()
    """An opening and a closing tag, if the model puts its answer between such."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, *self.answer_tags

    def start(self, prompt: str, prefill: str) -> Start:
        # Only the prompt's end counts: earlier messages may hold any marker.
        opened, closed = prefill.rfind(self.opening), prefill.rfind(self.closing)
        if opened != closed:
            return Start.THINKING if opened > closed else Start.ANSWERING
        end = prompt.rstrip().removesuffix(prefill.strip()).rstrip()
        if end.endswith((self.opening, self.opening + self.label)):
            return Start.THINKING
        if prefill.strip():
            return Start.ANSWERING
        return Start.THOUGHT if end.endswith(self.closing) else Start.FREE

    def read(self, scanner: Scanner, out: Collector, expected: Expected) -> Reading[None]:
        ends: tuple[str, ...] = ()
        thought = expected.start is not Start.ANSWERING and (
            yield from self._read_thinking(scanner, out, expected)
        )
        if thought and expected.split:
            yield from scanner.take(_NEWLINES)
            if (yield from scanner.accept(*self.answer_tags[:1])):
                ends = self.answer_tags[1:]
        elif thought:
            out.text((yield from scanner.take(_NEWLINES)))
        if expected.calls:
            yield from expected.calls.read(scanner, out, after_text=expected.calls_after_text, ends=ends)
        else:
            while (yield from scanner.until(ends, out.text)):
                pass

    def _read_thinking(self, scanner: Scanner, out: Collector, expected: Expected) -> Reading[bool]:
        out.thinking = expected.start is Start.THINKING
        space, after = yield from scanner.peek(SPACE)
        opening = yield from scanner.accept(*[space + self.opening] * (after == self.opening[0]))
        if not (opening or out.thinking):
            return False
        out.thinking = True
        if expected.split:
            yield from scanner.accept(*[self.label + "\n", self.label] * bool(opening and self.label))
            closed = yield from scanner.until((self.closing,), _without_outer_newlines(out.reasoning))
        else:
            out.text(opening)
            closed = yield from scanner.until((self.closing,), out.text)
            out.text(closed)
        out.thinking = not closed
        return True

    def grammar(self, lark: Lark, start: Start, answer: str | None, calls: str | None) -> str:
        then = lark.rule(either(filter(None, (answer, calls))))
        if start not in (Start.FREE, Start.THINKING):
            return then
        opening = lark.leading_marker(self.opening) if start is Start.FREE else NOTHING
        ways = [then]
        if self.answer_tags and answer:
            ways.append(f"{literal(self.answer_tags[0])} {answer} {literal(self.answer_tags[1])}")
        thought = rf'{opening} {lark.through(self.closing)} ("\n" | "\n\n")? {either(ways)}'
        return f"{thought} | {then}" if start is Start.FREE else thought


def _without_outer_newlines(sink: Sink) -> Sink:
    begun, held = False, 0

    def write(text: str) -> None:
        nonlocal begun, held
        text = text if begun else text.lstrip("\n")
        body = text.rstrip("\n")
        if body:
            sink("\n" * held + body)
            begun, held = True, 0
        held += len(text) - len(body)

    return write
