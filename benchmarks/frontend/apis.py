"""The server's CPU time for each streamed token, in each API, on the same prompts.

The APIs take turns in short rounds, so that a change in the machine's speed touches them alike.
"""

import asyncio
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import aiohttp

PROMPT_WORDS = 512
OUTPUT_TOKENS = 128
_WORDS = ("the", "of", "and", "to", "in", "is", "that", "it", "for", "on", "with", "as", "at", "by", "from")


def _user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


APIS: dict[str, tuple[str, Callable[[str], dict[str, Any]]]] = {
    "chat": ("/v1/chat/completions", lambda text: {"messages": _user(text), "max_tokens": OUTPUT_TOKENS}),
    "completions": ("/v1/completions", lambda text: {"prompt": text, "max_tokens": OUTPUT_TOKENS}),
    "responses": ("/v1/responses", lambda text: {"input": text, "max_output_tokens": OUTPUT_TOKENS}),
    "messages": ("/v1/messages", lambda text: {"messages": _user(text), "max_tokens": OUTPUT_TOKENS}),
}


async def run_round(port: int, api: str, *, streams: int, requests: int, adapters: Sequence[str]) -> int:
    """Returns the number of events that came. The paced engine gives every request all its tokens."""
    path, fields = APIS[api]
    rng, numbers = random.Random(0), iter(range(requests))

    async def caller(session: aiohttp.ClientSession) -> int:
        events = 0
        for number in numbers:
            text = " ".join(rng.choices(_WORDS, k=PROMPT_WORDS))
            body = fields(text) | {"model": adapters[number % len(adapters)], "stream": True}
            async with session.post(path, json=body, raise_for_status=True) as response:
                data = await response.read()
            if b'"error":{' in data:
                raise SystemExit(f"{path}: {data[-300:]!r}")
            events += data.count(b"\n\n")
        return events

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
        return sum(await asyncio.gather(*(caller(session) for _ in range(streams))))


def compare(
    port: int,
    cpu_seconds: Callable[[], float],
    *,
    apis: Sequence[str],
    streams: int,
    rounds: int,
    adapters: Sequence[str],
) -> None:
    requests = 2 * streams
    tokens = requests * OUTPUT_TOKENS
    costs: dict[str, list[float]] = {api: [] for api in apis}
    events = dict.fromkeys(apis, 0)
    asyncio.run(run_round(port, apis[0], streams=streams, requests=streams, adapters=adapters))  # to warm up
    for _ in range(rounds):
        for api in apis:
            before = cpu_seconds()
            events[api] += asyncio.run(
                run_round(port, api, streams=streams, requests=requests, adapters=adapters)
            )
            costs[api].append((cpu_seconds() - before) / tokens * 1e6)
    first = statistics.median(costs[apis[0]])
    for api, cost in costs.items():
        median = statistics.median(cost)
        print(
            f"{api}, {streams} streams: server CPU for each token {median:.1f} us "
            f"({min(cost):.1f} to {max(cost):.1f} in {rounds} rounds), {median / first:.2f} times {apis[0]}; "
            f"{events[api] / rounds / tokens:.2f} events for each token"
        )
