"""Copies files from an origin, taking their digests on the way, and gives up on one that is too slow."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3

from lorakeet.storage.errors import DiskFullError, SourceUnavailableError
from lorakeet.storage.listing import File, Listing
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, Origin

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Transfer:
    executor: Executor | None = None
    """Writes and digests. Its size is how many cores all transfers together may use."""
    stall_seconds: float = 30.0
    """For a listing, and for each MiB."""
    backoff_seconds: tuple[float, ...] = (0.25, 1.0, 2.0)
    """Before each further attempt."""

    async def retried(self, attempt: Callable[[], Awaitable[T]]) -> T:
        for seconds in self.backoff_seconds:
            try:
                return await attempt()
            except SourceUnavailableError as error:
                logger.warning("%s; trying again", error)
            await asyncio.sleep(seconds * random.uniform(0.75, 1.25))
        return await attempt()

    async def list(self, origin: Origin) -> Listing:
        try:
            return await asyncio.wait_for(origin.list(), self.stall_seconds)
        except TimeoutError:
            raise SourceUnavailableError(
                f"{origin.label} did not answer in {self.stall_seconds:g} s"
            ) from None

    async def copy(
        self, origin: Origin, file: File, target: Path | None, progress: Callable[[int], object] | None = None
    ) -> str:
        """Returns the file's digest. With no target it is only read."""
        loop, digest, received = asyncio.get_running_loop(), blake3(), 0
        with writing(), ExitStack() as stack:
            stream = stack.enter_context(target.open("wb")) if target else None

            def take(chunks: Iterable[bytes | memoryview]) -> None:
                for chunk in chunks:
                    digest.update(chunk)
                    if stream:
                        stream.write(chunk)

            async with aclosing(origin.read(file)) as chunks:
                while received <= file.size and (batch := await self._batch(chunks, origin)):
                    size = sum(map(len, batch))
                    received += size
                    await loop.run_in_executor(self.executor, take, batch)
                    if progress:
                        progress(size)
        if received != file.size:
            raise SourceUnavailableError(
                f"{file.name} in {origin.label} was cut off, or is still being written"
            )
        return digest.hexdigest()

    async def _batch(self, chunks: Chunks, origin: Origin) -> Sequence[bytes | memoryview]:
        batch, size = [], 0
        try:
            async with asyncio.timeout(self.stall_seconds):
                while size < CHUNK_BYTES and (chunk := await anext(chunks, None)) is not None:
                    batch.append(chunk)
                    size += len(chunk)
        except TimeoutError:
            raise SourceUnavailableError(
                f"{origin.label} is too slow: it sent less than 1 MiB in {self.stall_seconds:g} s"
            ) from None
        return batch


async def together(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure stops the rest, and is raised as itself once they have ended."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


@contextmanager
def writing() -> Iterator[None]:
    """Around whatever writes to the cache."""
    try:
        yield
    except OSError as error:
        raise DiskFullError(
            f"the cache cannot be written: {error.strerror}. Make room, or choose another --cache-dir"
        ) from None
