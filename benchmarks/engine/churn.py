"""2,000 loads and unloads of mixed ranks, in pools that stay nearly full. Two layers of the 8B shape."""

import mmap
import random
from pathlib import Path

import torch

from benchmarks.engine.session import Session
from benchmarks.workload import copies, write_adapters, write_model
from lorakeet.engine.messages import AdapterRef, Residency

CYCLES, RANKS, POOL = 2000, [1, 3, 8, 16, 24, 64], 256 << 20
RANK_BYTES = 2 * 2 * 81920


def run(session: Session) -> None:
    model = write_model(session.folder / "two-layers", "llama-8b", num_hidden_layers=2)
    driver = session.driver(model, adapter_device_bytes=POOL, adapter_host_bytes=POOL, kv_cache_bytes=1 << 28)
    files, choose = write_adapters(model, RANKS), random.Random(0)
    held: dict[AdapterRef, int] = {}

    def load(adapter: AdapterRef) -> bool:
        """Whether it reached the GPU, and evicted nothing."""
        driver.events.clear()
        driver.load([adapter])
        sizes = [event.size_bytes for event in driver.events if isinstance(event, Residency)]
        held[adapter] = max(sizes)
        return len(sizes) == 2 and all(sizes)

    row = session.table("Churn", "cycles", "host MB", "GPU MB", "all loads fitted")
    fitted = True
    for cycle in range(1, CYCLES + 1):
        index = choose.randrange(len(RANKS))
        while sum(held.values()) + RANKS[index] * RANK_BYTES + 4096 > POOL:
            driver.drop([gone := choose.choice(list(held))])
            del held[gone]
        fitted &= load(copies([files[index]], 1, str(cycle))[0])
        if cycle in (100, CYCLES):
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
            row(cycle, resident / 1e6, torch.cuda.memory_reserved() / 1e6, fitted)
