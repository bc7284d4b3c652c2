"""A pause holds new requests, lets those under way end, and cannot last for ever."""

import asyncio
from contextlib import ExitStack

from lorakeet.api.pause import Pause


async def settled(*tasks):
    for _ in range(5):
        await asyncio.sleep(0)
    return [task.done() for task in tasks]


def test_a_pause_drains_old_requests_and_holds_new_ones_only_until_its_own_end():
    async def scenario():
        pause = Pause()
        await pause.enter(old := ExitStack())
        pause.begin()
        new, drain = asyncio.create_task(pause.enter(ExitStack())), asyncio.create_task(pause.drain())
        assert await settled(new, drain) == [False, False]
        old.close()
        assert await settled(new, drain) == [False, True] and drain.result()
        pause.end()
        pause.begin()
        assert await settled(new) == [True]

    asyncio.run(scenario())


def test_a_pause_that_nobody_ends_lapses():
    async def scenario():
        pause = Pause(seconds=0.01)
        await pause.enter(ExitStack())
        pause.begin()
        drained, _ = await asyncio.gather(pause.drain(), pause.enter(ExitStack()))
        assert not drained and not pause.active

    asyncio.run(scenario())
