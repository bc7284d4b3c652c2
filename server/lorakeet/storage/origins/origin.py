"""The interface of an origin: an opened source whose files can be listed and read."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar

import anyio

from lorakeet.storage.listing import File, Listing, Locator, stamp

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
Chunks = AsyncGenerator[bytes | memoryview, None]


class Origin(ABC):
    """One folder of files. Its methods raise nothing but SourceError."""

    label: str
    """The origin's name in messages."""
    server: str
    """Identifies the remote server or mount. Concurrent fetches are limited for each."""
    atomic = False
    """All its files change at once, so a listing never shows half an upload."""

    @abstractmethod
    async def list(self, subfolder: str = "") -> Listing:
        """Lists the origin's own folder, or afterwards one below it. Names are relative to that folder."""

    @abstractmethod
    def read(self, file: File) -> Chunks:
        """The bytes of a listed file, whose name is relative to the origin's own folder."""

    def locator(self, files: Sequence[File]) -> Locator:
        """How to find these files again. Call it after reading them."""
        return Locator(stamp=stamp(files))


async def run_blocking(call: Callable[[], T]) -> T:
    """Runs `call` in a thread outside any bounded pool, so that a hung mount blocks nothing else."""
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
