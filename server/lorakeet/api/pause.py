"""A trainer's pause. It holds new requests for the adapters that a caller can replace, and no others."""

import asyncio
import logging
from contextlib import ExitStack

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 300.0
"""A pause then ends by itself, so that a trainer that has crashed does not hold the others for ever."""


class Pause:
    def __init__(self, seconds: float = PAUSE_SECONDS) -> None:
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self._under_way = 0
        self._resumed = asyncio.Event()
        self._settled = asyncio.Event()
        """Set once this pause has no request under way, or has ended."""

    @property
    def active(self) -> bool:
        return self._timer is not None

    def begin(self) -> None:
        """Pausing again does not put off the end."""
        if not self.active:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._lapse)
            self._resumed, self._settled = asyncio.Event(), asyncio.Event()

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._resumed.set()
        self._settled.set()

    async def drain(self) -> bool:
        """Waits for the requests that began before the pause. False if the pause ends first."""
        if self._under_way:
            await self._settled.wait()
        return self.active and not self._under_way

    async def enter(self, held: ExitStack) -> None:
        """A request waits for the end of the pause that it met, but not for one that follows at once."""
        if self.active:
            await self._resumed.wait()
        self._under_way += 1
        held.callback(self._leave)

    def _leave(self) -> None:
        self._under_way -= 1
        if not self._under_way:
            self._settled.set()

    def _lapse(self) -> None:
        logger.warning("Nobody called /resume within %g s of /pause, so the pause has ended", self._seconds)
        self.end()
