"""The engine's process: runs the step loop on commands from a socket. `client.py` starts it.

The loop never waits for the front end. Events that the socket cannot take yet are buffered.
"""

import contextlib
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

import msgspec

from lorakeet.common import logs
from lorakeet.common.errors import LorakeetError
from lorakeet.engine import wire
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.messages import Command, Event
from lorakeet.workers.channel import Channel, ChannelClosedError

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


def _step_forever(engine: Steppable, channel: Channel) -> NoReturn:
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


def _exit_with_front_end() -> None:
    """Kills the engine and its ranks once the front end closes stdin, even if they are loading or stuck."""
    os.read(sys.stdin.fileno(), 1)
    time.sleep(_CLOSE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def _describe(error: Exception) -> str:
    """On one line, because the operator quotes the log's last line in a deployment's status."""
    text = " ".join(str(error).split())
    return text if isinstance(error, LorakeetError) else f"{type(error).__name__}: {text[:1000]}"


def _start(channel: Channel, check: Callable[[EngineConfig], object], build: Build) -> Steppable:
    while True:
        for payload in channel.receive(None):
            start = msgspec.msgpack.decode(payload, type=wire.Start)
            try:
                if not start.dry_run:
                    return build(start.config)
                check(start.config)
                channel.send(None)
            except LorakeetError as error:
                channel.send(str(error))
            except Exception as error:
                logger.exception("The engine could not start")
                channel.send(f"the engine could not start: {_describe(error)}")


def run(check: Callable[[EngineConfig], object], build: Build) -> None:
    """`check` raises what `build` would, as far as that can be known without the weights."""
    logs.configure()
    faulthandler.enable()
    # A service manager may signal every process. The front end drains requests, and needs the engine for it.
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=_exit_with_front_end, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    with (
        contextlib.suppress(ChannelClosedError),
        contextlib.closing(_start(channel, check, build)) as engine,
    ):
        channel.send(engine.info)
        # Otherwise each full garbage collection walks all of torch's objects, in the middle of a step.
        gc.freeze()
        try:
            _step_forever(engine, channel)
        except ChannelClosedError:
            raise
        except Exception as error:
            # Before `close`, which can hang after a CUDA or NCCL error. The front end then kills us.
            logger.exception("The engine has failed")
            channel.send(_describe(error))
            channel.socket.close()
            sys.exit(1)


def _main() -> None:
    gc.disable()  # Imports make little garbage, and looking for it takes half a second.
    try:
        from lorakeet.engine.budget import plan
        from lorakeet.engine.engine import Engine
    except Exception as error:  # such as a missing libcuda
        import_error = error

        def fail(config: EngineConfig) -> NoReturn:
            raise import_error

        run(check=fail, build=fail)
    else:
        gc.freeze()
        gc.enable()
        logs.adopt("transformers")
        run(check=plan, build=Engine)


if __name__ == "__main__":
    _main()
