"""What the gateway costs, and what its routing saves: `python -m benchmarks.gateway cost|routing`.

The gateway is the real command, held to one core. The pods are stand-ins with no model.
"""

import argparse
import asyncio
import itertools
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stand_in_pod import TOKEN, StandInPod

PROMPT = "x" * 2048
PODS, ADAPTERS, ROOM = 4, 200, 25
WARM_UP, REQUESTS = 1000, 4000


@dataclass(frozen=True)
class Gateway:
    url: str
    private: str


@asynccontextmanager
async def gateway_for(http: aiohttp.ClientSession, pods: Sequence[str]) -> AsyncIterator[Gateway]:
    with tempfile.NamedTemporaryFile("w", buffering=1) as token:
        print(TOKEN, file=token)
        flags = [f"--servers={pods[0]}", f"--admin-token-file={token.name}", "--port=0", "--private-port=0"]
        command = Path(sys.executable).with_name("lorakeet-operator")
        process = await asyncio.create_subprocess_exec(
            command, "gateway", *flags, stderr=asyncio.subprocess.PIPE
        )
        try:
            os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
            assert process.stderr
            await process.stderr.readuntil(b", port ")
            ports = re.findall(r"\d+", (await process.stderr.readline()).decode())
            gateway = Gateway(*(f"http://127.0.0.1:{port}" for port in ports))
            await http.put(
                f"{gateway.private}/admin/pods",
                json={"urls": pods},
                headers={"Authorization": f"Bearer {TOKEN}"},
            )
            yield gateway
        finally:
            process.kill()
            await process.wait()


@asynccontextmanager
async def pod_process(token_seconds: float) -> AsyncIterator[str]:
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-m", "benchmarks.stand_in_pod", str(token_seconds)]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    try:
        assert process.stdout
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.kill()
        await process.wait()


async def stream(
    http: aiohttp.ClientSession, url: str, model: str, tokens: int, prompt: str = PROMPT
) -> tuple[float, int]:
    """Seconds to the first event, and how many reads the answer took: events that came together are one."""
    start = time.perf_counter()
    body = {"model": model, "prompt": prompt, "stream": True, "max_tokens": tokens}
    async with http.post(f"{url}/v1/completions", json=body) as answer:
        await answer.content.readany()
        first = time.perf_counter() - start
        return first, 1 + sum([1 async for _ in answer.content.iter_any()])


async def first_token(http: aiohttp.ClientSession) -> None:
    async with pod_process(0) as pod, gateway_for(http, [pod]) as gateway:
        pairs = [
            [(await stream(http, url, "a", 1))[0] * 1e3 for url in (pod, gateway.url)] for _ in range(2200)
        ]
    direct, through = zip(*pairs[200:], strict=True)
    for name, at in (("median", 49), ("p99", 98)):
        alone, relayed = (statistics.quantiles(times, n=100)[at] for times in (direct, through))
        print(
            f"First token, {name}: {alone:.2f} ms direct, {relayed:.2f} relayed, {relayed - alone:.2f} added"
        )


async def chunks(http: aiohttp.ClientSession) -> None:
    streams, tokens = 256, 600

    async def cpu_seconds(gateway: Gateway) -> float:
        families = text_string_to_metric_families(await (await http.get(f"{gateway.private}/metrics")).text())
        return next(family.samples[0].value for family in families if family.name == "process_cpu_seconds")

    async with pod_process(0.014) as pod, gateway_for(http, [pod]) as gateway:
        start, before = time.perf_counter(), await cpu_seconds(gateway)
        results = await asyncio.gather(*(stream(http, gateway.url, "base", tokens) for _ in range(streams)))
        seconds, busy = time.perf_counter() - start, await cpu_seconds(gateway) - before
    total, apart = streams * tokens, sum(reads for _, reads in results)
    print(
        f"Chunks: {total / seconds:,.0f} a second, on {busy / seconds:.0%} of a core "
        f"({total / busy:,.0f} per CPU second); {min(1, apart / total):.0%} arrived singly"
    )


async def zipf_traffic(
    http: aiohttp.ClientSession, pods: Sequence[StandInPod], clients: int, url: Callable[[], str]
) -> tuple[int, float]:
    """Cold loads, and the busiest pod's mean number of running requests over the mean of all."""
    rng, samples = random.Random(0), list[list[int]]()
    names = [f"adapter-{number}" for number in range(ADAPTERS)]
    weights = [1 / (1 + number) for number in range(ADAPTERS)]

    async def send(count: int) -> None:
        requests = iter(
            [
                (name, rng.randint(2, 10), rng.randbytes(256).hex())
                for name in rng.choices(names, weights, k=count)
            ]
        )

        async def client() -> None:
            for request in requests:
                samples.append([pod.running for pod in pods])
                await stream(http, url(), *request)

        await asyncio.gather(*(client() for _ in range(clients)))

    await send(WARM_UP)
    samples.clear()
    before = sum(pod.cold_loads for pod in pods)
    await send(REQUESTS)
    loads = [statistics.mean(column) for column in zip(*samples, strict=True)]
    return sum(pod.cold_loads for pod in pods) - before, max(loads) / statistics.mean(loads)


async def routed(http: aiohttp.ClientSession, clients: int, gateways: int) -> tuple[int, float]:
    """Requests are dealt to the gateways in turn or, with none, to the pods."""
    async with AsyncExitStack() as stack:
        pods = [await StandInPod(ROOM, load_seconds=0.05, token_seconds=0.01).start() for _ in range(PODS)]
        for pod in pods:
            stack.push_async_callback(pod.stop)
        urls = [pod.url for pod in pods]
        fronts = [(await stack.enter_async_context(gateway_for(http, urls))).url for _ in range(gateways)]
        return await zipf_traffic(http, pods, clients, itertools.cycle(fronts or urls).__next__)


async def routing(http: aiohttp.ClientSession, client_counts: Sequence[int]) -> None:
    print(
        "| clients | gateways | cold loads | of round robin's | busiest pod / mean |\n|---|---|---|---|---|"
    )
    for clients in client_counts:
        results = [await routed(http, clients, gateways) for gateways in range(3)]
        for gateways, (loads, busiest) in enumerate(results):
            front = gateways or "round robin"
            print(
                f"| {clients} | {front} | {loads} | {loads / results[0][0]:.2f} | {busiest:.2f} |", flush=True
            )


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["cost", "routing"])
    parser.add_argument("--clients", type=int, nargs="+", default=[8, 32, 128], help="for routing")
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}")
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as http:
        if args.part == "cost":
            await first_token(http)
            await chunks(http)
        else:
            await routing(http, args.clients)


if __name__ == "__main__":
    uvloop.run(main())
