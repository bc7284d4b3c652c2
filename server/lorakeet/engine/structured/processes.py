"""The supervisor's handles on its child processes, and its records of requests and grammars."""

import contextlib
import mmap
import os
import signal
import socket
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from lorakeet.engine.structured import limits
from lorakeet.engine.structured.protocol import Advance, Define, Forget, Remove, Start, WorkerCommand
from lorakeet.engine.structured.vocabulary import PACKET_BYTES, ForkWorker, Outcome, ReapWorker
from lorakeet.workers import sandbox
from lorakeet.workers.channel import Channel

Role = Literal["trial", "shared", "dedicated"]

VocabularyKey = tuple[str, int]
"""A tokenizer's fingerprint and the model's vocabulary size."""

_MARKER_BYTES = 64
_FORK_OVERHEAD_BYTES = 3 * limits.MIB
"""Page tables and pages copied on write, which a worker's resident size does not show."""


@dataclass(eq=False, slots=True)
class Grammar:
    id: int
    text: str
    role: Role = "trial"
    """Of the workers that it may run on."""
    error: str | None = None
    """Why it cannot be compiled."""


@dataclass(eq=False, slots=True)
class Request:
    handle: int
    text: str
    adapter_folder: str | None
    vocab_size: int
    stop_token_ids: tuple[int, ...]
    offset: int
    due_since: float | None
    """When the engine asked for the next bitmask. None while that is ready."""
    tokens: list[int] = field(default_factory=list)
    grammar: Grammar | None = None
    worker: "WorkerProcess | None" = None


class SharedMemory:
    """Allocates blocks whose sizes are powers of two."""

    def __init__(self, fd: int) -> None:
        self.map = mmap.mmap(fd, 0)
        self.used_bytes = 0
        self._sizes: dict[int, int] = {}
        self._free: dict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int) -> int:
        size = 1 << (max(size, _MARKER_BYTES) - 1).bit_length()
        if self._free[size]:
            return self._free[size].pop()
        offset, self.used_bytes = self.used_bytes, self.used_bytes + size
        self._sizes[offset] = size
        return offset

    def free(self, offset: int) -> None:
        self._free[self._sizes[offset]].append(offset)


class TokenizerProcess:
    """Runs `vocabulary.identify` or `vocabulary.serve`."""

    def __init__(self, main: Callable[[socket.socket], None]) -> None:
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.pid = sandbox.fork(lambda: main(theirs), keep_fds=[theirs.fileno()])
        self.ready = False
        self.memory_bytes = 0
        self._exit_code: int | None = None

    def read_outcome(self) -> Outcome:
        """Call this when the socket is readable."""
        if packet := self.socket.recv(PACKET_BYTES):
            self.ready = True
            self.measure()
            return msgspec.msgpack.decode(packet, type=Outcome)
        code = self.close()
        causes: dict[int, str] = {
            sandbox.TIME_LIMIT_EXIT: f"takes more than {limits.VOCABULARY_CPU_SECONDS:g} s of CPU time",
            sandbox.MEMORY_LIMIT_EXIT: f"takes more than the {limits.VOCABULARY_MEMORY_BYTES >> 20} MiB of "
            "memory allowed, or more than the grammars in use leave free",
        }
        return Outcome(error=f"reading it {causes.get(code) or sandbox.describe_exit(code)}")

    def measure(self) -> None:
        self.memory_bytes = sandbox.anonymous_memory(self.pid)

    def abort(self) -> None:
        """Ends it as a failed allocation would."""
        os.kill(self.pid, signal.SIGABRT)

    def call(self, command: ForkWorker | ReapWorker, fds: list[int]) -> int | None:
        """Blocks for a few milliseconds at most. Returns None if the fork server has died."""
        with contextlib.suppress(OSError, msgspec.DecodeError):
            socket.send_fds(self.socket, [msgspec.msgpack.encode(command)], fds)
            return msgspec.msgpack.decode(self.socket.recv(PACKET_BYTES), type=int)
        return None

    def close(self) -> int:
        """A fork server that is ready ends its workers, and then itself. Returns the exit code."""
        if self._exit_code is None:
            self.socket.close()
            if not self.ready:
                os.kill(self.pid, signal.SIGKILL)
            self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._exit_code


class WorkerProcess:
    def __init__(self, server: TokenizerProcess, role: Role, memory: SharedMemory) -> None:
        self.server = server
        self.role = role
        self.requests: dict[int, Request] = {}
        self.grammars: dict[Grammar, None] = {}
        """Those that it has been given, least recently used first."""
        self.pending = 0
        """Bitmasks that it owes."""
        self.has_answered = False
        self.abandoned: dict[int, int] = {}
        """The bitmask offsets of removed requests, by handle, while it may still write to them."""
        self.busy_ticks = 0
        """How many of the supervisor's ticks it has run for since it last owed nothing."""
        self.memory_bytes = _FORK_OVERHEAD_BYTES
        self.killed_for: Literal["memory", "idleness"] | None = None
        self._measured = False
        self._paused = False
        self._memory = memory
        self._commands: list[WorkerCommand] = []
        self._tokens: dict[int, int] = {}
        self._marker_offset = memory.allocate(_MARKER_BYTES)
        struct.pack_into("q", memory.map, self._marker_offset, 0)
        ours, theirs = socket.socketpair()
        with theirs:
            # If the fork server has died, the channel closes at once, as it does when a worker dies.
            self._pid = server.call(ForkWorker(self._marker_offset, role == "dedicated"), [theirs.fileno()])
        self.channel = Channel(ours)

    @property
    def current_handle(self) -> int:
        """The request that it is working on, or was when it died. 0 if there is none."""
        return int(struct.unpack_from("q", self._memory.map, self._marker_offset)[0])

    def start(self, request: Request, grammar: Grammar) -> None:
        if grammar not in self.grammars:
            self._commands.append(Define(grammar.id, grammar.text))
        self.grammars.pop(grammar, None)
        self.grammars[grammar] = None
        if len(self.grammars) > (1 if self.role == "trial" else limits.COMPILED_GRAMMARS_PER_WORKER):
            oldest = next(iter(self.grammars))
            del self.grammars[oldest]
            self._commands.append(Forget(oldest.id))
        self._commands.append(
            Start(
                handle=request.handle,
                grammar_id=grammar.id,
                tokens=request.tokens,
                stop_token_ids=request.stop_token_ids,
                vocab_size=request.vocab_size,
                offset=request.offset,
            )
        )
        self.requests[request.handle], request.worker = request, self
        self.pending += 1

    def advance(self, handle: int, token: int) -> None:
        self._tokens[handle] = token
        self.pending += 1

    def detach(self, request: Request) -> None:
        del self.requests[request.handle]
        request.worker = None
        self.pending -= request.due_since is not None
        self._tokens.pop(request.handle, None)
        self._commands.append(Remove(request.handle))

    def flush(self) -> None:
        if self._tokens:
            self._commands.append(Advance(self._tokens))
        if self._commands:
            self.channel.send(self._commands)
            self._commands, self._tokens, self._measured = [], {}, False

    def measure(self) -> None:
        if self._pid and not self._measured:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it died with its fork server
                grown = sandbox.anonymous_memory(self._pid) - self.server.memory_bytes
                self.memory_bytes = max(grown, 0) + _FORK_OVERHEAD_BYTES
            self._measured = not (self.pending or self.abandoned)

    def set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def kill(self, reason: Literal["memory", "idleness"]) -> None:
        """The supervisor calls `reap` when it sees the channel close."""
        self.killed_for = reason
        self._signal(signal.SIGKILL)

    def reap(self) -> int | None:
        """Returns the exit code, or None if the fork server is gone."""
        self.channel.socket.close()
        code = self.server.call(ReapWorker(self._pid), []) if self._pid else None
        for offset in (self._marker_offset, *self.abandoned.values()):
            self._memory.free(offset)
        return code

    def _signal(self, number: int) -> None:
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)
