"""One file over several connections, since an object store limits the speed of each."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import aclosing

from lorakeet.storage.origins.origin import Chunks

RANGE_BYTES = 4 << 20
RANGES_AT_ONCE = 8

_Arrivals = asyncio.Queue[bytes | memoryview | None]


async def in_ranges(size: int, read: Callable[[int, int], Chunks]) -> Chunks:
    """The first unfinished range is passed on as it arrives. The others wait in memory."""

    async def fill(start: int, arrivals: _Arrivals) -> None:
        try:
            async with aclosing(read(start, min(start + RANGE_BYTES, size))) as chunks:
                async for chunk in chunks:
                    arrivals.put_nowait(chunk)
        finally:
            arrivals.put_nowait(None)

    starts = deque(range(0, size, RANGE_BYTES))
    begun = deque[tuple[asyncio.Task[None], _Arrivals]]()
    try:
        while starts or begun:
            while starts and len(begun) < RANGES_AT_ONCE:
                arrivals = _Arrivals()
                begun.append((asyncio.create_task(fill(starts.popleft(), arrivals)), arrivals))
            task, arrivals = begun[0]
            while (chunk := await arrivals.get()) is not None:
                yield chunk
            await task
            begun.popleft()
    finally:
        for task, _ in begun:
            task.cancel()
        await asyncio.gather(*(task for task, _ in begun), return_exceptions=True)
