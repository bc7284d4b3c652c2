"""The interface of an origin: an opened source whose files can be listed and read."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

from lorakeet.storage.errors import SourceUnavailableError
from lorakeet.storage.listing import File, Listing, Locator, stamp

T = TypeVar("T")

CHUNK_BYTES = 1 << 20
Chunks = AsyncGenerator[bytes | memoryview, None]


class Origin(ABC):
    """One folder of files. Its methods raise nothing but SourceError and InvalidImageError."""

    label: str
    """The origin's name in messages."""
    server: str
    """Identifies the remote server or mount. Concurrent fetches are limited for each."""

    async def version(self) -> str:
        """Identifies all the files without listing them, in a source that changes them all at once."""
        return ""

    async def prepare(self, stall_seconds: float) -> None:  # noqa: B027
        """Does whatever must precede a listing and may take long, such as unpacking an image."""

    @abstractmethod
    async def list(self, subfolder: str = "") -> Listing:
        """Lists the origin's own folder, or afterwards one below it. Names are relative to that folder."""

    @abstractmethod
    def read(self, file: File) -> Chunks:
        """The bytes of a listed file, whose name is relative to the origin's own folder."""

    def locator(self, files: Sequence[File]) -> Locator:
        """How to find these files again. Call it after reading them."""
        return Locator(stamp=stamp(files))

    def close(self) -> None:  # noqa: B027
        """Frees whatever `prepare` put on the disk."""


async def next_batch(chunks: Chunks, label: str, stall_seconds: float) -> list[bytes | memoryview]:
    """At least 1 MiB, or all that is left."""
    batch, size = [], 0
    try:
        async with asyncio.timeout(stall_seconds):
            while size < CHUNK_BYTES and (chunk := await anext(chunks, None)) is not None:
                batch.append(chunk)
                size += len(chunk)
    except TimeoutError:
        raise SourceUnavailableError(
            f"{label} is too slow: it sent less than 1 MiB in {stall_seconds:g} s"
        ) from None
    return batch


async def within(seconds: float, label: str, answer: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(answer, seconds)
    except TimeoutError:
        raise SourceUnavailableError(f"{label} did not answer in {seconds:g} s") from None


async def run_blocking(call: Callable[[], T]) -> T:
    """Runs `call` in a thread outside any bounded pool, so that a hung mount blocks nothing else."""
    return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
