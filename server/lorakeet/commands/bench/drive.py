"""Sends a workload to a server."""

import argparse
import asyncio
import dataclasses
import json
import random
import time
from pathlib import Path

import aiohttp
from tqdm import tqdm

from lorakeet.commands.bench import report, stream
from lorakeet.commands.bench.stream import Outcome
from lorakeet.commands.bench.workload import Call, Workload, calls
from lorakeet.common.errors import LorakeetError

_CONCURRENCY = 16
_SAMPLING = ("temperature", "top_p", "top_k", "repetition_penalty")
_PATHS = {"completions": "/v1/completions", "chat": "/v1/chat/completions"}


async def bench(args: argparse.Namespace) -> int:
    """The exit status is 1 if any request failed."""
    headers = {"Content-Type": "application/json"}
    if args.api_key:
        headers["Authorization"] = f"Bearer {args.api_key}"
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=args.timeout)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=timeout) as session:
        workload = await _workload(args, session)
        url = args.url + _PATHS[workload.endpoint]
        if args.warmup:
            # With prompts of its own, so that it leaves nothing in a prefix cache for the others.
            warmup = dataclasses.replace(workload, requests=args.warmup, seed=workload.seed + 1, rate=None)
            for outcome in await _drive(session, url, calls(warmup), workload.concurrency, "Warming up"):
                if outcome.error:
                    raise LorakeetError(f"a request for {outcome.model} failed: {outcome.error}")
        measured = calls(workload)
        start = time.perf_counter()
        outcomes = await _drive(session, url, measured, workload.concurrency, "Requests")
        summary = report.summarize(outcomes, workload.model, time.perf_counter() - start)
    print(report.table(summary))
    if args.output:
        _save(
            {"version": 1, "url": args.url, "workload": dataclasses.asdict(workload)} | summary, args.output
        )
    return 1 if summary["errors"] else 0


async def _workload(args: argparse.Namespace, session: aiohttp.ClientSession) -> Workload:
    if args.endpoint == "chat" and args.prompts == "ids":
        raise LorakeetError("a chat takes no token ids: use --prompts text, or --endpoint completions")
    model, adapters = args.model, args.adapters
    if model is None or adapters is None:
        parents = await _list_models(session, args.url)
        model = model or next(iter(parents))
        adapters = [name for name, parent in parents.items() if parent] if adapters is None else adapters
    derived = {
        "model": model,
        "adapters": adapters,
        "prompts": args.prompts or ("text" if args.endpoint == "chat" else "ids"),
        "seed": random.randrange(2**31) if args.seed is None else args.seed,
        "sampling": {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None},
        "concurrency": args.concurrency or (None if args.rate else _CONCURRENCY),
    }
    return Workload(
        **{field.name: (vars(args) | derived)[field.name] for field in dataclasses.fields(Workload)}
    )


async def _list_models(session: aiohttp.ClientSession, url: str) -> dict[str, str | None]:
    """Each model's parent."""
    try:
        async with session.get(f"{url}/v1/models") as response:
            if response.status == 401:
                raise LorakeetError(f"{url} wants a valid --api-key")
            response.raise_for_status()
            first, *others = (await response.json())["data"]
            return {model["id"]: model.get("parent") for model in (first, *others)}
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise LorakeetError(f"cannot list the models of {url}: {error or type(error).__name__}") from None


async def _drive(
    session: aiohttp.ClientSession, url: str, planned: list[Call], concurrency: int | None, label: str
) -> list[Outcome]:
    slots = asyncio.Semaphore(concurrency or len(planned))
    start = time.perf_counter()

    async def send(call: Call) -> Outcome:
        try:
            return await stream.send(session, url, call)
        finally:
            slots.release()
            progress.update()

    with tqdm(total=len(planned), desc=label, unit=" requests", disable=None, leave=False) as progress:
        tasks = []
        for call in planned:
            await asyncio.sleep(max(0, call.due - (time.perf_counter() - start)))
            await slots.acquire()
            tasks.append(asyncio.create_task(send(call)))
        return await asyncio.gather(*tasks)


def _save(figures: dict[str, object], file: Path) -> None:
    try:
        file.write_text(json.dumps(figures, indent=2) + "\n")
    except OSError as error:
        raise LorakeetError(f"cannot write {file}: {error.strerror}") from None
