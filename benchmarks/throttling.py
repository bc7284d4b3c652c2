"""Adapter loads under a real CPU quota, with derived threads and with a large node's.

    python -m benchmarks.throttling

Each rank is a process in a new child cgroup, so this needs the right to make one. A load is what the engine
does from a file in the page cache to host memory: check it, then pack this rank's shard.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.workload import write_adapters, write_model
from lorakeet.adapters.space import Extent
from lorakeet.adapters.store import AdapterStore
from lorakeet.common import cgroup, cpu
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from tools.local_cluster.node.cgroup import Cgroup as Quota

LLAMA_70B = {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
NODE_CORES = 80


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def rank_process(model: Path, adapter: str, rank: int, ranks: int, quota: Quota, orders: Connection) -> None:
    layout = Layout(read_spec(model), rank, ranks)
    quota.join()
    while threads := orders.recv():
        # A new store has new threads, which take torch's count when they first compute.
        torch.set_num_threads(threads)
        store = AdapterStore(layout, torch.bfloat16, torch.empty(0), 1 << 30)
        while orders.recv():
            _, units = store.measure(adapter).result()
            store.pack(adapter, [Extent(0, units)]).result()
            orders.send(None)
        store.close()


def measure(model: Path, ranks: int, cases: list[tuple[float, int]], repeats: int) -> None:
    (adapter,) = write_adapters(model, [16])
    quota = asyncio.run(Quota.create(f"lorakeet-benchmark-{os.getpid()}", "2"))
    if quota is None:
        raise SystemExit("this benchmark needs the right to make a cgroup")
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(ranks)]
    processes = [
        context.Process(target=rank_process, args=(model, adapter.folder, rank, ranks, quota, theirs))
        for rank, (_, theirs) in enumerate(pipes)
    ]

    def tell(order: int) -> None:
        for ours, _ in pipes:
            ours.send(order)

    def load() -> float:
        start = time.perf_counter()
        tell(True)
        for ours, _ in pipes:
            ours.recv()
        return time.perf_counter() - start

    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        for cores, threads in cases:
            quota.limit(str(cores))
            tell(threads)
            load()
            counters = cgroup.Cgroup(Path(f"/proc/{processes[0].pid}"))
            seconds, throttled = [], 0
            for _ in range(repeats):
                time.sleep(0.2)  # each load begins with a whole period's quota
                before = counters.throttling().throttled_periods
                seconds.append(load())
                throttled += counters.throttling().throttled_periods - before
            tell(False)
            mark = " (derived)" if threads == cpu.budget(cores, ranks).threads else ""
            spread = f"{statistics.median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})"
            row(model.name, ranks, cores, f"{threads}{mark}", spread, f"{throttled / repeats:.1f}")
    finally:
        for process in processes:
            process.kill()
            process.join()
        asyncio.run(quota.remove())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}, torch {torch.__version__}\n")
    row("shape", "ranks", "CPU limit", "threads a rank", "seconds: median (range)", "throttled periods")
    row(*["---"] * 6)
    with tempfile.TemporaryDirectory() as folder:
        story = [(cores, n) for cores in (2, 1) for n in (cpu.budget(cores, 4).threads, NODE_CORES)]
        measure(write_model(Path(folder, "70B"), "llama-8b", **LLAMA_70B), 4, story, repeats)
        measure(
            write_model(Path(folder, "8B"), "llama-8b"),
            1,
            [(2, 1), (2, 2), (2, 4), (0.5, 1), (0.5, 2)],
            repeats,
        )


if __name__ == "__main__":
    main()
