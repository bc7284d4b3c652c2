"""The engine's own process: the step loop, fed from a socket. `client.py` starts it.

The loop never waits for the front end. Events that the socket cannot take yet are kept for the next step.
"""

import contextlib
import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import msgspec

from lorakeet.common import logs
from lorakeet.common.errors import LorakeetError
from lorakeet.engine import wire
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.messages import Command, Event

logger = logging.getLogger("lorakeet.engine")

_CLOSE_SECONDS = 3.0


class Steppable(Protocol):
    """What the loop needs of an engine."""

    @property
    def info(self) -> EngineInfo: ...
    @property
    def busy(self) -> bool: ...
    def send(self, command: Command) -> None: ...
    def step(self) -> list[Event]: ...
    def close(self) -> None: ...


Build = Callable[[EngineConfig], Steppable]


class _FrontEndGoneError(Exception):
    pass


class _Channel:
    """Frames over a socket that never blocks."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._received = bytearray()
        self._unsent = bytearray()

    def send(self, value: object) -> None:
        self._unsent += wire.frame(value)
        self._flush()

    def receive(self, timeout: float) -> Iterator[bytearray]:
        writing = [self._socket] if self._unsent else []
        readable, writable, _ = select.select([self._socket], writing, [], timeout)
        if writable:
            self._flush()
        if readable:
            try:
                data = self._socket.recv(1 << 20)
            except ConnectionError:
                data = b""
            if not data:
                raise _FrontEndGoneError
            self._received += data
        return wire.take_frames(self._received)

    def _flush(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):  # `receive` reports the latter
            del self._unsent[: self._socket.send(self._unsent)]


def _step_forever(engine: Steppable, channel: _Channel) -> None:
    decode = msgspec.msgpack.Decoder(list[Command]).decode
    last_sent = 0.0
    while True:
        for payload in channel.receive(0 if engine.busy else wire.HEARTBEAT_SECONDS):
            for command in decode(payload):
                engine.send(command)
        events = engine.step() if engine.busy else []
        now = time.monotonic()
        if events or now - last_sent >= wire.HEARTBEAT_SECONDS:
            channel.send(events)
            last_sent = now


def _end_with_front_end() -> None:
    """The front end holds the other end of stdin. This works even while the engine loads, or is stuck."""
    os.read(sys.stdin.fileno(), 1)
    time.sleep(_CLOSE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _start(channel: _Channel, check: Callable[[EngineConfig], object], build: Build) -> Steppable:
    while True:
        for payload in channel.receive(wire.HEARTBEAT_SECONDS):
            start = msgspec.msgpack.decode(payload, type=wire.Start)
            try:
                if not start.dry_run:
                    return build(start.config)
                check(start.config)
                channel.send(None)
            except LorakeetError as error:
                channel.send(str(error))


def run(check: Callable[[EngineConfig], object], build: Build) -> None:
    """`check` raises what `build` would, as far as that can be known without weights."""
    logs.configure()
    # A service manager may signal every process. Draining is the front end's job, and needs the engine.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_end_with_front_end, daemon=True).start()
    channel = _Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        with contextlib.closing(_start(channel, check, build)) as engine:
            channel.send(engine.info)
            # Otherwise each full collection walks all of torch, in the middle of some step.
            gc.freeze()
            _step_forever(engine, channel)
    except _FrontEndGoneError:
        pass
    except Exception:
        logger.exception("The engine has failed")
        sys.exit(1)


if __name__ == "__main__":
    from lorakeet.engine.budget import plan
    from lorakeet.engine.engine import Engine

    logs.adopt("transformers")
    run(plan, Engine)
