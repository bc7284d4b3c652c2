"""Two tenants with weights 1 and 3 saturate the real engine."""

import asyncio
import itertools
import uuid
from collections import Counter
from dataclasses import dataclass
from typing import Any

from benchmarks.tenants.pods import Pods, cancel, tenant
from lorakeet.common.catalog import Entry
from tests.support import tiny

BATCH = 16
TOKENS = 60_000


@dataclass(frozen=True)
class Traffic:
    clients: int = 2 * BATCH
    adapters: int = 1
    prompt: int = 32
    output: int = 32


CASES = {
    "Equal traffic": (Traffic(), Traffic()),
    "The light one has 4 times the clients, on 4 adapters": (Traffic(8 * BATCH, adapters=4), Traffic()),
    "The light one's prompts are 8 times as long": (Traffic(prompt=256), Traffic()),
}


async def measure(pods: Pods, scale: float) -> None:
    server = pods.start(f"--max-num-seqs={BATCH}", "--kv-cache-memory-bytes=64Mi", paced=False)
    entries = []
    for seed, (name, number) in enumerate([("heavy", 0), *(("light", number) for number in range(4))]):
        tiny.save_adapter(pods.folder / f"adapters/{seed}", pods.model, seed=seed)
        entries.append(Entry(name=f"{name}/{number}", stable=await pods.admit(str(seed)), tenant=name))
    await pods.publish([tenant("light", 1), tenant("heavy", 3)], entries)
    for case, (light, heavy) in CASES.items():
        tokens = await _saturate(pods, server, {"light": light, "heavy": heavy}, int(scale * TOKENS))
        more, fewer = tokens["heavy"], tokens["light"]
        print(f"{case}: {more:,} and {fewer:,} tokens, {more / fewer:.2f} to 1", flush=True)


async def _saturate(pods: Pods, server: Any, traffic: dict[str, Traffic], total: int) -> Counter[str]:
    """Each tenant's prompt and output tokens, once a tenth as many have warmed the queues up."""
    tokens = Counter[str]()

    async def client(name: str, own: Traffic) -> None:
        for turn in itertools.count():
            fields = {"model": f"{name}/{turn % own.adapters}", "cache_salt": uuid.uuid4().hex}
            assert await pods.complete(server, name, own.prompt, own.output, **fields) == 200
            tokens[name] += own.prompt + own.output

    clients = [
        asyncio.create_task(client(name, own)) for name, own in traffic.items() for _ in range(own.clients)
    ]
    for goal in (total // 10, total):
        tokens.clear()
        while tokens.total() < goal and not any(task.done() for task in clients):
            await asyncio.sleep(0.02)
    await cancel(clients)
    return tokens
