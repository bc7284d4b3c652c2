"""What every origin offers."""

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
    """Names it in messages."""
    server: str
    """Origins that share this are slow together."""

    @abstractmethod
    async def list(self) -> Listing: ...

    @abstractmethod
    def read(self, file: File) -> Chunks:
        """The bytes of a file of the latest listing."""

    def locator(self, files: Sequence[File]) -> Locator:
        """For files that have been read."""
        return Locator(stamp=stamp(files))


async def blocking(call: Callable[[], T]) -> T:
    """Waits in a thread of no shared pool, so that a hung mount or server holds up nobody else."""
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
