"""The order in which flows get a worker, and the limit on all workers together."""

import asyncio
import functools
import pickle
import time

from lorakeet.workers import fork_server
from lorakeet.workers.pool import Pool, Turns


def order_served(turns, flows, cancelled=()):
    async def main():
        served = []

        async def job(flow):
            async with turns.take(flow):
                served.append(flow)
                await asyncio.sleep(0)
                await asyncio.sleep(0)

        tasks = [asyncio.create_task(job(flow)) for flow in flows]
        await asyncio.sleep(0)
        for index in cancelled:
            tasks[index].cancel()
        await asyncio.wait(tasks)
        return "".join(served)

    return asyncio.run(main())


def test_a_flow_with_many_jobs_takes_turns_with_the_others():
    assert order_served(Turns(size=1, per_flow=1), "aaaabbc") == "abcabaa"


def test_a_flow_at_its_own_limit_leaves_the_other_workers_free():
    assert order_served(Turns(size=2, per_flow=1), "aaab") == "abaa"


def test_cancelled_jobs_give_up_their_turns():
    assert order_served(Turns(size=1, per_flow=1), "abcd", cancelled=[0, 1]) == "acd"


def hold_memory(worker, mib, seconds):
    held = b"x" * (mib << 20)
    time.sleep(seconds)
    return len(held) >> 20


def test_past_the_limit_on_all_workers_the_largest_is_killed(monkeypatch):
    monkeypatch.setattr(fork_server, "TOTAL_MEMORY_BYTES", 100 << 20)
    # A heap with 240 MB freed below its last block. Workers that reuse those pages must be charged for them.
    blocks = [bytes([index % 256]) * 60_000 for index in range(4000)]
    del blocks[:-1]
    pool = Pool(
        fork_server.ForkServer(None), fork_server.Limits(cpu_seconds=60, memory_bytes=1 << 30), size=2
    )

    async def main():
        jobs = [functools.partial(hold_memory, mib=m, seconds=s) for m, s in ((20, 0.2), (120, 60))]
        return await asyncio.gather(
            *(pool.run(pickle.dumps(job), "") for job in jobs), return_exceptions=True
        )

    small, large = asyncio.run(main())
    assert small == 20 and "together with other" in str(large)
