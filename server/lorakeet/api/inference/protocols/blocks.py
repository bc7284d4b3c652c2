"""What Responses and Messages share: an answer, and an earlier turn, is a list of blocks of one kind each."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from lorakeet.api.bodies import CalledFunction, Message, ToolCall
from lorakeet.api.inference.events import Delta, Usage
from lorakeet.api.inference.protocols.base import Json, Writer, encode, new_call_id
from lorakeet.api.text.pieces import Arguments, CallStart, Reasoning


@dataclass
class AssistantTurn:
    """Gathers the blocks of an earlier answer into the one message that chat templates expect."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        self.calls.append(ToolCall(id=id, function=CalledFunction(name=name, arguments=arguments)))

    def message(self) -> Message:
        return Message(
            role="assistant",
            content="\n".join(filter(None, self.texts)),
            reasoning_content="\n".join(filter(None, self.thoughts)) or None,
            tool_calls=self.calls,
        )


Kind = Literal["text", "reasoning", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    """A call's tool."""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    """Its text or its arguments so far, where the writer keeps them."""


def named_event(value: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))


class BlockWriter(Writer):
    """Writes a response of one choice. A block lasts until a piece of another kind, or another call."""

    def __init__(self, stream: bool) -> None:
        self._stream = stream
        self._events: list[bytes] = []
        self._block: Block | None = None

    def write(self, deltas: list[Delta], usage: Usage, last: bool) -> bytes:
        (delta,) = deltas
        if delta.prompt and self._stream:
            self._begin(usage)
        block = self._block
        for piece in delta.pieces:
            if isinstance(piece, CallStart):
                block = self._next_block("call", piece.name)
                continue
            kind: Kind = (
                "call"
                if isinstance(piece, Arguments)
                else "reasoning"
                if isinstance(piece, Reasoning)
                else "text"
            )
            if not block or block.kind != kind:
                block = self._next_block(kind)
            self._extend(block, piece.text)
        if last:
            if block:
                self._close(block, complete=delta.finish != "length")
            self._end(delta, usage)
        data, self._events = b"".join(self._events), []
        return data

    def _next_block(self, kind: Kind, name: str = "") -> Block:
        if previous := self._block:
            self._close(previous, complete=True)
        self._block = Block(kind, previous.index + 1 if previous else 0, name, new_call_id() if name else "")
        if self._stream:
            self._open(self._block)
        return self._block

    @abstractmethod
    def _begin(self, usage: Usage) -> None:
        """Called only in a stream. This and the others append to `_events`."""

    @abstractmethod
    def _open(self, block: Block) -> None:
        """Called only in a stream."""

    @abstractmethod
    def _extend(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block, complete: bool) -> None: ...

    @abstractmethod
    def _end(self, delta: Delta, usage: Usage) -> None:
        """If the response is not streamed, this appends its body."""
