"""Ends a request's work when its caller disconnects."""

import asyncio
import contextlib
from collections.abc import Iterator

import anyio
from starlette.types import Receive


@contextlib.contextmanager
def cancel_on_disconnect(receive: Receive) -> Iterator[None]:
    """Use it once the body has been read: the only message left to receive is then a disconnect."""
    with anyio.CancelScope() as scope:
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: scope.cancel())
        try:
            yield
        finally:
            disconnect.cancel()
