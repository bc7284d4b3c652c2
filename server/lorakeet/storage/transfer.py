"""Copies files from an origin, taking their digests on the way, and gives up on one that is too slow."""

import asyncio
import errno
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from blake3 import blake3

from lorakeet.storage.errors import DiskFullError, RateLimitedError, SourceUnavailableError
from lorakeet.storage.listing import TEMPLATES_FOLDER, File, Listing
from lorakeet.storage.origins.origin import Origin, next_batch, within

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Transfer:
    executor: Executor | None = None
    """Runs file writes and hashing. Its size bounds the cores that all transfers use together."""
    stall_seconds: float = 30.0
    """The timeout of a listing, and of each MiB of a download."""
    backoff_seconds: tuple[float, ...] = (0.25, 1.0, 2.0)
    """The wait before each retry."""
    rate_limit_seconds: float = 5.0
    """The longest wait for a rate limit to end. With a longer one the fetch fails at once."""

    async def with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        for seconds in self.backoff_seconds:
            try:
                return await attempt()
            except SourceUnavailableError as error:
                limited = error.seconds if isinstance(error, RateLimitedError) else 0.0
                if limited > self.rate_limit_seconds:
                    raise
                logger.warning("%s; trying again", error)
            await asyncio.sleep(limited + seconds * random.uniform(0.75, 1.25))
        return await attempt()

    async def list(self, origin: Origin) -> Listing:
        """The origin's own folder, with the files of its folder of named chat templates."""
        found = await self.list_folder(origin)
        if TEMPLATES_FOLDER not in found.folders:
            return found
        templates = (await self.list_folder(origin, TEMPLATES_FOLDER)).files.values()
        nested = [replace(file, name=f"{TEMPLATES_FOLDER}/{file.name}") for file in templates]
        return Listing.of([*found.files.values(), *nested], found.folders)

    async def list_folder(self, origin: Origin, subfolder: str = "") -> Listing:
        await origin.prepare(self.stall_seconds)
        return await within(self.stall_seconds, origin.label, origin.list(subfolder))

    async def version(self, origin: Origin) -> str:
        return await within(self.stall_seconds, origin.label, origin.version())

    async def copy(
        self, origin: Origin, file: File, target: Path | None, progress: Callable[[int], object] | None = None
    ) -> str:
        """Returns the file's digest. With no target it is only read."""
        loop, digest, received = asyncio.get_running_loop(), blake3(), 0
        with translate_write_errors(), ExitStack() as stack:
            if target and "/" in file.name:
                target.parent.mkdir(exist_ok=True)
            stream = stack.enter_context(target.open("wb")) if target else None

            def take(chunks: Iterable[bytes | memoryview]) -> None:
                for chunk in chunks:
                    digest.update(chunk)
                    if stream:
                        stream.write(chunk)

            async with aclosing(origin.read(file)) as chunks:
                while received <= file.size and (
                    batch := await next_batch(chunks, origin.label, self.stall_seconds)
                ):
                    size = sum(map(len, batch))
                    received += size
                    await loop.run_in_executor(self.executor, take, batch)
                    if progress:
                        progress(size)
        if received != file.size:
            sent = f"was cut off after {received:,}" if received < file.size else "is longer"
            raise SourceUnavailableError(
                f"{file.name} in {origin.label} was listed with {file.size:,} bytes, but {sent}"
            )
        return digest.hexdigest()


async def gather_or_cancel(jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the other jobs before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


@contextmanager
def translate_write_errors() -> Iterator[None]:
    """Turns an OSError from writing to the cache into a DiskFullError."""
    try:
        yield
    except OSError as error:
        remedies = {
            errno.ENOSPC: "Make room, or choose another --cache-dir",
            errno.EDQUOT: "Make room, or choose another --cache-dir",
            errno.EMFILE: "Raise the limit of open files",
        }
        remedy = remedies.get(error.errno or 0, "Check --cache-dir")
        raise DiskFullError(f"the cache cannot be written: {error.strerror}. {remedy}") from None
