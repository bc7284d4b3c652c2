"""The front end's handle on the engine's process. Importing this loads no torch.

    client = EngineClient()      # the process starts, and imports torch
    client.configure(config)     # it loads the model
    await client.connect()       # it is ready

Only these wait for the engine; `send` never does. Use a client from one event loop.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.engine import wire
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.messages import (
    Abort,
    AdapterInfo,
    AdapterRef,
    Command,
    Event,
    Failed,
    Generate,
    Load,
    Loaded,
    Profile,
    Profiled,
    Started,
    Token,
)

logger = logging.getLogger(__name__)

E = TypeVar("E", bound=Event)
Listener = Callable[[Any], None]

_CLOSE_SECONDS = 5.0
_STOPPED = "the engine has stopped; the server's log says why"


class EngineError(LorakeetError):
    """The engine could not start, has stopped, or could not do what was asked through no fault of it."""


class EngineClient(asyncio.Protocol):
    info: EngineInfo
    """Set by `connect`."""

    def __init__(self, module: str = "lorakeet.engine.process") -> None:
        """`module` calls `process.run`."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own, Ctrl-C reaches the front end alone, and one signal ends every rank.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.stopped = asyncio.Event()
        self.last_event_at = time.monotonic()
        """When the latest events arrived."""
        self._handshakes: asyncio.Queue[wire.Handshake] = asyncio.Queue()
        self._running = False
        self._transport: asyncio.Transport
        self._decode = msgspec.msgpack.Decoder(list[Event]).decode
        self._received = bytearray()
        self._unsent: list[Command] = []
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._subscribers: dict[type, list[Listener]] = defaultdict(list)

    async def check(self, config: EngineConfig) -> None:
        """Raises what can be said against the model before its weights are there."""
        self._start(wire.Start(config, dry_run=True))
        await self._handshake()

    def configure(self, config: EngineConfig) -> None:
        self._start(wire.Start(config))

    async def connect(self) -> EngineInfo:
        info = await self._handshake()
        assert info is not None
        self.info = info
        return info

    def disconnect(self) -> None:
        """Fails all that is in flight."""
        self._transport.abort()

    def close(self) -> None:
        """Ends the engine and its ranks. It blocks, and may be called after the event loop has ended."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS if self._running else 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def subscribe(self, kind: type[E], callback: Callable[[E], None]) -> None:
        """Calls back with every event of a kind, in order. A `Token` goes to its generation alone."""
        self._subscribers[kind].append(callback)

    def send(self, command: Command) -> None:
        """Commands of one turn of the event loop leave together, in order."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(command)

    def new_id(self) -> int:
        return next(self._ids)

    def generate(self, command: Generate, listener: Callable[[Started | Token | Failed], None]) -> None:
        """The listener hears every event of the generation, up to its last token, a failure or `abort`."""
        self._ask(command, listener)

    def abort(self, id: int) -> None:
        if self._listeners.pop(id, None):
            self.send(Abort(id))

    async def load(self, adapter: AdapterRef) -> AdapterInfo:
        """Raises AdapterError if the adapter cannot be served, and EngineError for any other failure."""
        answer = await self._answer(Load(self.new_id(), adapter))
        assert isinstance(answer, Loaded)
        return answer.info

    async def profile(self, steps: int, path: str) -> None:
        """If this is cancelled, so is the trace."""
        command = Profile(self.new_id(), steps, path)
        try:
            await self._answer(command)
        finally:
            self.abort(command.id)

    def _start(self, start: wire.Start) -> None:
        with contextlib.suppress(OSError):  # `_handshake` reports it
            self._socket.sendall(wire.frame(start))

    async def _handshake(self) -> EngineInfo | None:
        if not hasattr(self, "_transport"):
            loop = asyncio.get_running_loop()
            self._transport, _ = await loop.create_connection(lambda: self, sock=self._socket)
        handshake = await self._handshakes.get()
        if isinstance(handshake, str):
            raise EngineError(handshake)
        return handshake

    def _ask(self, command: Generate | Load | Profile, listener: Listener) -> None:
        self._listeners[command.id] = listener
        self.send(command)

    async def _answer(self, command: Load | Profile) -> Loaded | Profiled:
        future: asyncio.Future[Loaded | Profiled | Failed] = asyncio.get_running_loop().create_future()

        def listen(event: Event) -> None:
            if isinstance(event, Loaded | Profiled | Failed) and not future.done():
                future.set_result(event)

        self._ask(command, listen)
        answer = await future
        if isinstance(answer, Failed):
            raise (AdapterError if answer.cause == "adapter" else EngineError)(answer.message)
        return answer

    def _flush(self) -> None:
        commands, self._unsent = self._unsent, []
        if self.stopped.is_set():
            self._fail_all()
        else:
            self._transport.write(wire.frame(commands))

    def _fail_all(self) -> None:
        for id in list(self._listeners):
            self._deliver(Failed(id, "engine", _STOPPED))

    def _deliver(self, event: Event) -> None:
        for callback in self._subscribers[type(event)]:
            callback(event)
        if isinstance(event, Failed | Loaded | Profiled):
            listener = self._listeners.pop(event.id, None)
        else:
            listener = self._listeners.get(event.id) if isinstance(event, Started) else None
        if listener:
            listener(event)

    def data_received(self, data: bytes) -> None:
        self.last_event_at = time.monotonic()
        self._received += data
        listeners = self._listeners
        for payload in wire.take_frames(self._received):
            if not self._running:
                handshake = msgspec.msgpack.decode(payload, type=wire.Handshake)
                self._running = isinstance(handshake, EngineInfo)
                self._handshakes.put_nowait(handshake)
                continue
            for event in self._decode(payload):
                try:
                    if type(event) is not Token:
                        self._deliver(event)
                    elif (
                        listener := listeners.pop(event.id, None) if event.finish else listeners.get(event.id)
                    ):
                        listener(event)
                except Exception:
                    # Raised from here, one request's fault would close the socket and end them all.
                    logger.exception("Could not handle %r", event)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopped.set()
        self._handshakes.put_nowait("the engine's process ended while it started. Is there enough memory?")
        self._fail_all()
