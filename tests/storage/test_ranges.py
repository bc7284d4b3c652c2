import asyncio
import random
from contextlib import aclosing

import pytest

from lorakeet.storage.origins import ranges

pytestmark = pytest.mark.anyio

DATA = random.Random(0).randbytes(1005)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 10)


async def test_ranges_that_end_in_any_order_are_passed_on_in_order_and_only_so_many_wait():
    rng, received, ahead = random.Random(0), bytearray(), []

    async def read(start, end):
        ahead.append(end - len(received))
        for at in range(start, end, 3):
            for _ in range(rng.randrange(20)):
                await asyncio.sleep(0)
            yield DATA[at : min(at + 3, end)]

    async for chunk in ranges.read_in_ranges(len(DATA), read):
        received += chunk
    assert received == DATA
    assert max(ahead) == 10 * ranges.MAX_CONCURRENT_RANGES


async def test_a_range_that_fails_ends_the_others():
    running = set()

    async def read(start, end):
        running.add(start)
        try:
            yield DATA[start:end]
            if start == 20:
                raise ConnectionError
            if start > 20:
                await asyncio.Event().wait()
        finally:
            running.remove(start)

    with pytest.raises(ConnectionError):
        async with aclosing(ranges.read_in_ranges(len(DATA), read)) as chunks:
            async for _ in chunks:
                pass
    assert not running
