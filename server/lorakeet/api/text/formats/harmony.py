"""gpt-oss's Harmony, in which an output is several messages. The prompt ends in <|start|>assistant.

<|channel|>analysis<|message|>THINKING<|end|>
<|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>

The recipient may also come before the channel. Commentary with no recipient is text for the user.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorakeet.api.text.formats.calls import CallFormat, ToolSchema
from lorakeet.api.text.formats.collector import Collector
from lorakeet.api.text.formats.json_calls import as_json, read_json_arguments
from lorakeet.api.text.formats.lark import Lark, either, literal
from lorakeet.api.text.formats.reasoning import Expected, ReasoningFormat, Start
from lorakeet.api.text.formats.scanner import SPACE, MalformedError, Reading, Scanner, Sink, discard

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_ENDS = (_END, _CALL, _RETURN)
_FUNCTION = " to=functions."
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_HEADER = re.compile(r"(?:<\|(?:start|channel|constrain)\|>\w*|\s*to=[\w.-]*|\s+(?:json\b|to?\Z)?)*")


@dataclass(frozen=True, kw_only=True)
class HarmonyCalls(CallFormat):
    """A call is a message, which `Harmony` finds. The model stops after one."""

    between: str = f"{_CALL}{_START}assistant"

    stop_markers = (_CALL, _RETURN)

    def write_call(self, name: str, arguments: Any) -> str:
        return f"{_CHANNEL}commentary{_FUNCTION}{name} {_CONSTRAIN}json{_MESSAGE}{as_json(arguments)}"

    def read_call(self, scanner: Scanner, out: Collector, before: str) -> Reading[str | None]:
        """`before` is the message's header."""
        if not (recipient := _RECIPIENT.search(before)) or recipient[1] not in out.tools:
            return ""
        out.start_call(recipient[1])
        yield from read_json_arguments(scanner, out)
        return None

    def call_grammar(self, lark: Lark, tool: ToolSchema) -> str:
        channel, recipient = f'{lark.marker(_CHANNEL)} "commentary"', literal(_FUNCTION + tool.name)
        header = f"({channel} {recipient} | {recipient} {channel})"
        kind = f'(" "? {lark.marker(_CONSTRAIN)} "json" | " " "json")?'
        return f"{header} {kind} {lark.marker(_MESSAGE)} {tool.as_json(lark)}"

    def grammar(self, lark: Lark, tools: Sequence[ToolSchema], *, several: bool, free_text: bool) -> str:
        call = lark.rule(either(self.call_grammar(lark, tool) for tool in tools))
        if not free_text:
            return call
        return f"{_whole_message(lark, 'commentary')}? ({call} | {_final(lark, lark.free_text(_END))})"


class Harmony(ReasoningFormat):
    is_optional = False
    efforts = ("low", "medium", "high")

    @property
    def markers(self) -> tuple[str, ...]:
        return _START, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS

    def start(self, prompt: str, prefill: str) -> Start:
        return Start.ANSWERING if prefill or prompt.endswith(_MESSAGE) else Start.FREE

    def read(self, scanner: Scanner, out: Collector, expected: Expected) -> Reading[None]:
        text, reasoning = _Paragraphs(out.text), _Paragraphs(out.reasoning)
        end = _END
        if expected.start is Start.ANSWERING:
            end = yield from scanner.until(_ENDS, text.write)
        while end:
            text.end()
            reasoning.end()
            header = yield from _read_header(scanner, text.write)
            if header is None:
                return
            if expected.calls and (yield from _read_call(expected.calls, scanner, out, header)):
                end = yield from scanner.until(_ENDS, discard)
                continue
            out.thinking = f"{_CHANNEL}analysis" in header
            ends = (_END,) if out.thinking and "to=" not in header else _ENDS  # As in the grammar.
            if out.thinking and not expected.split:
                out.text(header + _MESSAGE)
                end = yield from scanner.until(ends, out.text)
                out.text(end)
            else:
                end = yield from scanner.until(ends, (reasoning if out.thinking else text).write)
            out.thinking &= not end

    def grammar(self, lark: Lark, start: Start, answer: str | None, calls: str | None) -> str:
        if start is Start.ANSWERING:
            after_message = calls and f'{lark.through(_END)} {lark.marker(_START)} "assistant" {calls}'
            return either(filter(None, (answer, after_message)))
        then = either(filter(None, (answer and _final(lark, answer), calls)))
        return f"{_whole_message(lark, 'analysis')}* {then}"


def _read_header(scanner: Scanner, text: Sink) -> Reading[str | None]:
    """None if no message follows. What a model writes in place of a header is text."""
    space, _ = yield from scanner.peek(SPACE)
    parts = [(yield from scanner.accept(*(space + each for each in (_START, _CHANNEL, "to="))))]
    if not parts[0]:
        while (yield from scanner.until(_ENDS, text)):
            pass
        return None
    if (yield from scanner.until((_MESSAGE,), parts.append)):
        return "".join(parts)
    text(_HEADER.sub("", "".join(parts), count=1))
    return None


def _read_call(calls: CallFormat, scanner: Scanner, out: Collector, header: str) -> Reading[bool]:
    try:
        return (yield from calls.read_call(scanner, out, header)) is None
    except MalformedError:
        out.break_call()
        return True


def _whole_message(lark: Lark, channel: str) -> str:
    header = f"{lark.marker(_CHANNEL)} {literal(channel)} {lark.marker(_MESSAGE)}"
    return lark.rule(f'{header} {lark.through(_END)} {lark.marker(_START)} "assistant"')


def _final(lark: Lark, answer: str) -> str:
    kind = f'(" "? {lark.marker(_CONSTRAIN)} "json")?'
    return f'{lark.marker(_CHANNEL)} "final" {kind} {lark.marker(_MESSAGE)} {answer}'


class _Paragraphs:
    """Puts a blank line between the texts of several messages."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._written = False
        self._gap = ""

    def write(self, text: str) -> None:
        if text:
            self._sink(self._gap + text)
            self._written, self._gap = True, ""

    def end(self) -> None:
        self._gap = "\n\n" if self._written else ""
