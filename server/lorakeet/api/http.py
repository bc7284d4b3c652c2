"""Runs the HTTP server, and drains it on shutdown."""

import asyncio
import contextlib
import gc
import logging
import socket
import sys
import time
from collections.abc import Iterator, Sequence

import uvicorn
from fastapi import FastAPI

from lorakeet.api.calls import CallMiddleware
from lorakeet.api.protocol import Protocol
from lorakeet.api.records import Outlet
from lorakeet.api.service import Service
from lorakeet.engine.client import EngineError

logger = logging.getLogger(__name__)

# Longer than load balancers and gateways keep an idle connection, so that they always close first.
_KEEP_ALIVE_SECONDS = 120
_FLUSH_SECONDS = 2
"""For responses to be sent after the requests still in flight have been failed."""
# libuv accepts one connection for each listener in each turn of the loop, and under load a turn is a whole
# decode step. With one listener, the last of 256 callers who came together waited for seconds.
_LISTENERS = 32
# The GIL's switch interval: how long the event loop waits for a busy thread. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0005


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`startup.py` handles signals, because they must also interrupt a start-up."""
        yield


async def serve(
    app: FastAPI,
    listener: socket.socket,
    stop: asyncio.Event,
    drain_seconds: float,
    outlets: Sequence[Outlet],
) -> None:
    """Serves until `stop` is set and requests have drained. Raises EngineError if the engine stops first."""
    service: Service = app.state.service
    config = uvicorn.Config(
        CallMiddleware(app, service, outlets),
        http=Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    # Otherwise each full collection walks all of transformers and torch, and every stream waits for it.
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    logger.info(
        "Serving %s at http://%s:%d", service.base_names[0], f"[{host}]" if ":" in host else host, port
    )
    listeners = [listener.dup() for _ in range(_LISTENERS)]
    serving = asyncio.create_task(server.serve(listeners))
    ends = [asyncio.create_task(event.wait()) for event in (stop, service.client.stopped)]
    await asyncio.wait([serving, *ends], return_when=asyncio.FIRST_COMPLETED)

    # The port stays open while draining: new requests get a 503, but scrapes and peer downloads still work.
    service.draining.set()
    service.quotas.peers.resign()
    if not service.client.stopped.is_set():
        logger.info("Stopping: requests in flight have %g s to end", drain_seconds)
    deadline = time.monotonic() + drain_seconds
    while not (serving.done() or service.client.stopped.is_set()) and time.monotonic() < deadline:
        # uvicorn then waits for callers that are still reading.
        server.should_exit = not service.admission.sequences.used
        await asyncio.sleep(0.05)
    server.should_exit = True
    died = service.client.stopped.is_set()
    service.client.disconnect()
    if (await asyncio.wait([serving], timeout=_FLUSH_SECONDS))[0]:
        serving.result()
    if died:
        raise EngineError(
            f"the engine has stopped, and so has the server: {await service.client.stop_cause()}"
        )
