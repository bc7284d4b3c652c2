"""How closely three pods hold one tenant's limits, with no gateway and no operator."""

import asyncio
import itertools
import time
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp

from benchmarks.tenants.pods import Pods, cancel, tenant

CONCURRENT, TOKENS_PER_MINUTE = 64, 60_000
PROMPT, OUTPUT = 80, 20
SECONDS = 60


async def measure(pods: Pods, scale: float) -> None:
    servers = [pods.start(paced=True) for _ in range(3)]
    metered = [tenant(name, tokens_per_minute=TOKENS_PER_MINUTE) for name in ("steady", "crash")]
    await pods.publish([tenant("burst", concurrent_requests=CONCURRENT), *metered])
    await asyncio.sleep(2)
    for name, targets in (("every pod", servers), ("one pod", servers[1:2])):
        counts = [await _burst(pods, targets) for _ in range(max(1, int(10 * scale)))]
        print(
            f"{len(counts)} bursts of 300 at {name}, limit {CONCURRENT}: {min(counts)} to {max(counts)} ran"
        )
    print(
        f"{CONCURRENT} clients that move among the pods: %d of %d refused" % await _at_the_limit(pods, scale)
    )
    for name in ("steady", "crash"):
        used, allowed = await _flood(pods, name, scale * SECONDS)
        print(f"Tokens, {name}: {used:,} of {allowed:,.0f} allowed, {used / allowed - 1:+.2%}", flush=True)


async def _burst(pods: Pods, targets: list[Any]) -> int:
    for server in pods.servers:  # so that every pod holds a spare
        await pods.complete(server, "burst", 1, 1)
    async with AsyncExitStack() as streams:
        requests = [
            pods.request(targets[n % len(targets)], "burst", 1, 8000, stream=True) for n in range(300)
        ]
        answers = await asyncio.gather(*map(streams.enter_async_context, requests))
    await asyncio.sleep(0.5)
    while any(server.metric("lorakeet_tenant_requests_in_flight") for server in pods.servers):
        await asyncio.sleep(0.5)
    return sum(answer.status == 200 for answer in answers)


async def _at_the_limit(pods: Pods, scale: float) -> tuple[int, int]:
    async def client(first: int) -> list[int]:
        turns = range(first, first + max(3, int(30 * scale)))
        return [await pods.complete(pods.servers[turn % 3], "burst", 1, OUTPUT) for turn in turns]

    statuses = list(itertools.chain(*await asyncio.gather(*map(client, range(CONCURRENT)))))
    return statuses.count(429), len(statuses)


async def _flood(pods: Pods, name: str, seconds: float) -> tuple[int, float]:
    """The tokens answered, and a full bucket plus its refill. In "crash", the leader is killed half-way."""
    used, started, stop = 0, time.monotonic(), False

    async def client(server: Any) -> None:
        nonlocal used
        with suppress(aiohttp.ClientConnectionError):
            while not stop:
                if await pods.complete(server, name, PROMPT, OUTPUT) == 200:
                    used += PROMPT + OUTPUT
                else:
                    await asyncio.sleep(0.1)

    clients = [asyncio.create_task(client(server)) for server in pods.servers for _ in range(32)]
    await asyncio.sleep(seconds / 2)
    if name == "crash":
        pods.servers[0].process.kill()
    await asyncio.sleep(seconds / 2)
    stop, allowed = True, TOKENS_PER_MINUTE * (1 + (time.monotonic() - started) / 60)
    await asyncio.wait(clients)
    await cancel(clients)
    return used, allowed
