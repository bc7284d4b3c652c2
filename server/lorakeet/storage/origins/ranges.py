"""One file over several connections, since an object store limits the speed of each."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing

from lorakeet.storage.origins.origin import Chunks

RANGE_BYTES = 4 << 20
MAX_CONCURRENT_RANGES = 8

_ChunkQueue = asyncio.Queue[bytes | memoryview | None]


async def read_in_ranges(size: int, read: Callable[[int, int], Chunks]) -> Chunks:
    """Yields the file in order. The earliest range streams through, and later ones are buffered in memory."""

    async def fill(start: int, queue: _ChunkQueue) -> None:
        try:
            async with aclosing(read(start, min(start + RANGE_BYTES, size))) as chunks:
                async for chunk in chunks:
                    queue.put_nowait(chunk)
        finally:
            queue.put_nowait(None)

    starts = deque(range(0, size, RANGE_BYTES))
    in_flight = deque[tuple[asyncio.Task[None], _ChunkQueue]]()
    try:
        while starts or in_flight:
            while starts and len(in_flight) < MAX_CONCURRENT_RANGES:
                queue = _ChunkQueue()
                in_flight.append((asyncio.create_task(fill(starts.popleft(), queue)), queue))
            task, queue = in_flight[0]
            while (chunk := await queue.get()) is not None:
                yield chunk
            await task
            in_flight.popleft()
    finally:
        for task, _ in in_flight:
            task.cancel()
        await asyncio.gather(*(task for task, _ in in_flight), return_exceptions=True)
