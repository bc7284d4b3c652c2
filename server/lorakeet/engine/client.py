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

from lorakeet.common.errors import AdapterError, LorakeetError, ModelError
from lorakeet.engine import wire
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.messages import (
    Abort,
    AdapterInfo,
    AdapterRef,
    Command,
    Event,
    Failed,
    Fit,
    Generate,
    Load,
    Loaded,
    Profile,
    Profiled,
    SchedulerStats,
    Scores,
    Started,
    Token,
)
from lorakeet.workers.channel import frame, take_frames
from lorakeet.workers.sandbox import describe_exit

logger = logging.getLogger(__name__)

E = TypeVar("E", bound=Event)
Listener = Callable[[Any], None]

_CLOSE_SECONDS = 5.0
_PROGRESS_TIMEOUTS = 5
"""How many step timeouts requests may wait with no event at all. Loading an adapter causes none meanwhile."""
_MIN_PROGRESS_SECONDS = 120.0
_STOPPED = "the engine has stopped; the server's log says why"


class EngineError(LorakeetError):
    """The engine could not start, has stopped, or failed a command for a reason of its own."""


class EngineClient(asyncio.Protocol):
    info: EngineInfo
    """Set by `connect`."""

    def __init__(self, module: str = "lorakeet.engine.process") -> None:
        """`module` is run as the engine's process, and must call `process.run`."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In its own process group: Ctrl-C reaches only the front end, and one signal kills all ranks.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.stopped = asyncio.Event()
        self.last_event_at = time.monotonic()
        """When the latest frame arrived, heartbeats included."""
        self._last_progress_at = self.last_event_at
        self._stuck: str | None = None
        self._error: str | None = None
        self._handshakes: asyncio.Queue[wire.Handshake | EOFError] = asyncio.Queue()
        self._running = False
        self._transport: asyncio.Transport
        self._decode = msgspec.msgpack.Decoder(wire.Report).decode
        self._received = bytearray()
        self._unsent: list[Command] = []
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._generating = False
        """The engine last reported running or waiting sequences."""
        self._subscribers: dict[type, list[Listener]] = defaultdict(list)
        self.subscribe(SchedulerStats, self._on_stats)

    async def check(self, config: EngineConfig) -> None:
        """Raises EngineError for any problem with the model that shows without its weights."""
        self._start(wire.Start(config, dry_run=True))
        await self._handshake()

    def configure(self, config: EngineConfig) -> None:
        self._start(wire.Start(config))

    async def connect(self) -> EngineInfo:
        info = await self._handshake()
        assert info is not None
        self.info = info
        return info

    def problem(self) -> str | None:
        """Why the engine cannot serve requests now, if it cannot."""
        return "the engine has stopped" if self.stopped.is_set() else self._stuck

    async def watch(self, timeout: float) -> None:
        """Runs until cancelled. Whenever the engine is stuck, fails the commands in flight."""
        suspected = False
        while True:
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            now, reason = time.monotonic(), None
            if not self._generating:
                self._last_progress_at = now
            if now - self.last_event_at > timeout:
                reason = (
                    f"the engine has been stuck in one step for more than {timeout:g} s (--engine-timeout)"
                )
            elif (idle := now - self._last_progress_at) > max(
                _PROGRESS_TIMEOUTS * timeout, _MIN_PROGRESS_SECONDS
            ):
                reason = f"the engine is stuck: it has made no progress on its requests for {idle:.0f} s"
            # Checked twice, since it may be this process that was paused, with the engine's frames unread.
            if reason and suspected and not self.stopped.is_set():
                if not self._stuck:
                    logger.error("Failing the requests in flight: %s", reason)
                self._stuck = reason
                for id in self._listeners:
                    self.send(Abort(id))
                self._fail_all(reason)
            suspected = reason is not None

    async def stop_cause(self) -> str:
        """Why the engine has stopped: its last error, or how its process ended."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        while not self._error and self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        code = self._process.returncode
        return self._error or f"its process {'closed its socket' if code is None else describe_exit(code)}"

    def disconnect(self) -> None:
        """Fails every command in flight."""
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
        """Calls back with every event of a kind, in order. A `Token` goes only to its own listener."""
        self._subscribers[kind].append(callback)

    def send(self, command: Command) -> None:
        """Commands from one iteration of the event loop are sent in one frame, in order."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent.append(command)

    def new_id(self) -> int:
        return next(self._ids)

    def generate(self, command: Generate, listener: Callable[[Started | Token | Failed], None]) -> None:
        """The listener gets every event of the sequence, until its last token, a failure or `abort`."""
        self._send_with_listener(command, listener)

    def classify(self, command: Generate, listener: Callable[[Started | Scores | Failed], None]) -> None:
        """As `generate`, for a command with `SamplingParams.classify`."""
        self._send_with_listener(command, listener)

    def abort(self, id: int) -> None:
        if self._listeners.pop(id, None):
            self.send(Abort(id))

    async def load(self, adapter: AdapterRef, tenant: str = "") -> AdapterInfo:
        """Raises AdapterError if the adapter cannot be served, and EngineError for any other failure."""
        answer = await self._call(Load(self.new_id(), adapter, tenant))
        assert isinstance(answer, Loaded)
        return answer.info

    async def fit(self, folder: str, *, model: str, model_version: int, model_name: str) -> AdapterInfo:
        """As `load`, against another base's config. Raises ModelError if that base cannot be served."""
        answer = await self._call(Fit(self.new_id(), folder, model, model_version, model_name))
        assert isinstance(answer, Loaded)
        return answer.info

    async def profile(self, steps: int, path: str) -> None:
        """If this is cancelled, so is the trace."""
        command = Profile(self.new_id(), steps, path)
        try:
            await self._call(command)
        finally:
            self.abort(command.id)

    def _start(self, start: wire.Start) -> None:
        with contextlib.suppress(OSError):  # `_handshake` reports it
            self._socket.sendall(frame(start))

    async def _handshake(self) -> EngineInfo | None:
        if not hasattr(self, "_transport"):
            loop = asyncio.get_running_loop()
            self._transport, _ = await loop.create_connection(lambda: self, sock=self._socket)
        handshake = await self._handshakes.get()
        if isinstance(handshake, EOFError):
            raise EngineError(f"the engine could not start: {await self.stop_cause()}")
        if isinstance(handshake, str):
            raise EngineError(handshake)
        return handshake

    def _send_with_listener(self, command: Generate | Load | Fit | Profile, listener: Listener) -> None:
        self._listeners[command.id] = listener
        self.send(command)

    async def _call(self, command: Load | Fit | Profile) -> Loaded | Profiled:
        future: asyncio.Future[Loaded | Profiled | Failed] = asyncio.get_running_loop().create_future()

        def listen(event: Event) -> None:
            if isinstance(event, Loaded | Profiled | Failed) and not future.done():
                future.set_result(event)

        self._send_with_listener(command, listen)
        answer = await future
        if isinstance(answer, Failed):
            raise {"adapter": AdapterError, "model": ModelError}.get(answer.cause, EngineError)(
                answer.message
            )
        return answer

    def _flush(self) -> None:
        commands, self._unsent = self._unsent, []
        if self.stopped.is_set():
            self._fail_all(_STOPPED)
        else:
            self._transport.write(frame(commands))

    def _on_stats(self, stats: SchedulerStats) -> None:
        self._generating = bool(stats.running or stats.waiting)

    def _fail_all(self, message: str) -> None:
        for id in list(self._listeners):
            self._deliver(Failed(id, "engine", message))

    def _deliver(self, event: Event) -> None:
        for callback in self._subscribers[type(event)]:
            callback(event)
        if isinstance(event, Failed | Loaded | Profiled | Scores):
            listener = self._listeners.pop(event.id, None)
        else:
            listener = self._listeners.get(event.id) if isinstance(event, Started) else None
        if listener:
            listener(event)

    def data_received(self, data: bytes) -> None:
        self.last_event_at = time.monotonic()
        self._received += data
        listeners = self._listeners
        for payload in take_frames(self._received):
            if not self._running:
                handshake = msgspec.msgpack.decode(payload, type=wire.Handshake)
                self._running = isinstance(handshake, EngineInfo)
                self._handshakes.put_nowait(handshake)
                continue
            report = self._decode(payload)
            if isinstance(report, str):
                self._error = report
                continue
            if report or not self._generating:
                self._last_progress_at, self._stuck = self.last_event_at, None
            for event in report:
                try:
                    if type(event) is not Token:
                        self._deliver(event)
                    elif (
                        listener := listeners.pop(event.id, None) if event.finish else listeners.get(event.id)
                    ):
                        listener(event)
                except Exception:
                    # An exception here would close the socket, and so fail every request.
                    logger.exception("Could not handle %r", event)

    def connection_lost(self, exc: Exception | None) -> None:
        self.stopped.set()
        self._handshakes.put_nowait(EOFError())
        self._fail_all(_STOPPED)
