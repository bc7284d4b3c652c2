"""The order in which flows get a worker."""

import asyncio

from lorakeet.workers.pool import Turns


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
