"""Work under a real CPU quota, with derived threads and with others.

    python -m benchmarks.throttling pack    from a file in the page cache to host memory, a process a rank
    python -m benchmarks.throttling serve   a whole server on the CPU: tokens, and loads among them

It needs the right to make a cgroup.
"""

import argparse
import asyncio
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file

from benchmarks.workload import write_adapters, write_model
from lorakeet.adapters.allocator import Extent
from lorakeet.adapters.store import AdapterMemory
from lorakeet.common import cgroup, cpu
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from lorakeet.storage.model import open_model
from lorakeet.storage.paths import StoragePaths
from tests.support.server import Server, wait_until
from tools.local_cluster.node.cgroup import Cgroup as Quota

LLAMA_70B = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
SERVED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NODE_CORES = 80
REPEATS = 5
STREAMS = 4
OURS = "Lorakeet"


class Case(NamedTuple):
    cores: float
    loader: str
    threads: int


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))


def threads_cell(threads: int, cores: float, ranks: int) -> str:
    return f"{threads} (derived)" if threads == cpu.budget(cores, ranks).threads else str(threads)


@contextmanager
def new_quota() -> Iterator[Quota]:
    quota = asyncio.run(Quota.create(f"lorakeet-benchmark-{os.getpid()}", "2"))
    if quota is None:
        raise SystemExit("this benchmark needs the right to make a cgroup")
    try:
        yield quota
    finally:
        asyncio.run(quota.remove())


def tensor_by_tensor(adapter: str, rank: int, ranks: int) -> list[torch.Tensor]:
    """For comparison, the usual loader: each tensor is sharded and converted by torch's own pool."""
    tensors = load_file(Path(adapter, "adapter_model.safetensors")).values()
    shards = (tensor.chunk(ranks, dim=int(tensor.size(1) > tensor.size(0)))[rank] for tensor in tensors)
    return [torch.zeros(shard.shape, dtype=torch.bfloat16).copy_(shard) for shard in shards]


def rank_process(model: Path, adapter: str, rank: int, ranks: int, quota: Quota, orders: Connection) -> None:
    layout = Layout(read_spec(model), rank, ranks)
    quota.join()
    store = AdapterMemory(layout, torch.bfloat16, torch.empty(0), 1 << 30)
    while True:
        case = orders.recv()
        torch.set_num_threads(case.threads)
        if case.loader == OURS:
            store.pack(adapter, [Extent(0, store.inspect(adapter).result().units)]).result()
        else:
            tensor_by_tensor(adapter, rank, ranks)
        orders.send(None)


def pack(model: Path, ranks: int, cases: Sequence[Case], quota: Quota) -> None:
    """The adapter is in float32, as PEFT saves it, and is packed in bfloat16."""
    (adapter,) = write_adapters(model, [16], float32=True)
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(ranks)]

    def load(case: Case) -> float:
        start = time.perf_counter()
        for ours, _ in pipes:
            ours.send(case)
        for ours, _ in pipes:
            ours.recv()
        return time.perf_counter() - start

    with ExitStack() as stack:
        for rank, (_, theirs) in enumerate(pipes):
            process = context.Process(
                target=rank_process, args=(model, adapter.folder, rank, ranks, quota, theirs)
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
        for case in cases:
            quota.limit(str(case.cores))
            load(case)
            counters = cgroup.Cgroup(Path(f"/proc/{process.pid}"))
            seconds, throttled = [], 0
            for _ in range(REPEATS):
                time.sleep(0.2)  # each load begins with a whole period's quota
                before = counters.throttling().throttled_periods
                seconds.append(load(case))
                throttled += counters.throttling().throttled_periods - before
            spread = f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"
            threads = threads_cell(case.threads, case.cores, ranks)
            row(model.name, ranks, case.cores, case.loader, threads, spread, f"{throttled / REPEATS:.1f}")


def serve(model: Path, adapter: str, threads: int, limits: Sequence[float], quota: Quota) -> None:
    """One server, whose limit changes under it as a resized pod's does."""
    quota.limit("2")
    variables = {"LORAKEET_THREADS": "", "OMP_NUM_THREADS": str(threads)}
    with mock.patch("subprocess.Popen", partial(subprocess.Popen, preexec_fn=quota.join)):
        server = Server(
            SERVED,
            "--allow-runtime-adapters",
            folder=model / "server",
            env=variables | {"LORAKEET_CACHE_DIR": ""},
        )
    endless = {"model": "base", "prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    names = ("generation_tokens", "cpu_periods", "cpu_throttled_periods")

    def counters() -> list[float]:
        return [time.perf_counter(), *(server.metric(f"lorakeet_{name}_total") for name in names)]

    def load() -> float:
        body, start = {"lora_name": "a", "lora_path": adapter}, time.perf_counter()
        server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        seconds = time.perf_counter() - start
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "a"}).raise_for_status()
        return seconds

    with server:
        load()
        for cores in limits:
            quota.limit(str(cores))
            with server.http.stream("POST", "/v1/completions", json=endless | {"n": STREAMS}):
                wait_until(lambda: server.metric("vllm:num_requests_running") == STREAMS)
                before = counters()
                time.sleep(5)
                seconds, tokens, periods, throttled = (b - a for a, b in zip(before, counters(), strict=True))
                loaded = statistics.median(load() for _ in range(3))
            cell = threads_cell(threads, cores, 1)
            row(cores, cell, f"{tokens / seconds:.1f}", f"{throttled / periods:.0%}", f"{loaded:.2f}")
            wait_until(lambda: not server.metric("vllm:num_requests_running"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["pack", "serve"])
    part = parser.parse_args().part
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as name, new_quota() as quota:
        folder = Path(name)
        if part == "pack":
            header("shape", "ranks", "limit", "loader", "threads a rank", "seconds", "throttled periods")
            story = [
                Case(cores, loader, threads)
                for cores in (2, 1)
                for loader in (OURS, "tensor by tensor")
                for threads in (cpu.budget(cores, 4).threads, NODE_CORES)
            ]
            pack(write_model(folder / "70B", "llama-8b", **LLAMA_70B), 4, story, quota)
            pack(write_model(folder / "8B", "llama-8b"), 1, [Case(2, OURS, 1), Case(2, OURS, 2)], quota)
        else:
            header("limit", "threads", "tokens a second", "periods throttled", "seconds to load")
            shutil.copy(asyncio.run(open_model(SERVED, StoragePaths())).folder / "config.json", folder)
            (adapter,) = write_adapters(folder, [16], float32=True)
            for threads, limits in (1, (1, 1.5, 2)), (2, (1, 1.5, 2)), (NODE_CORES, (1, 2)):
                serve(folder, adapter.folder, threads, limits, quota)


if __name__ == "__main__":
    main()
