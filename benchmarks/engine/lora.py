"""Shrink and expand alone, on the four projections of an 8B layer, against their floors and PyTorch."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.engine.floors import BYTES_PER_SECOND
from benchmarks.engine.session import Session
from lorakeet.engine.tuning.bench import random_adapter, replay_ms
from lorakeet.engine.warmup import dummy_batch
from lorakeet.kernels.backend import BackendConfig, Linear
from lorakeet.kernels.packed import UNIT
from lorakeet.kernels.pytorch.lora import RowAdapters
from lorakeet.kernels.triton import lora
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

LAYERS = 4
CASES = {"decode, 32 rows of 32 adapters": (32, 1), "prefill, 16 adapters of 512 rows": (16, 512)}


def run(session: Session) -> None:
    session.stop()
    layout = Layout(replace(read_spec(session.model), num_layers=LAYERS))
    row = session.table("LoRA for one layer, µs", "case", "rank", "Triton", "floor", "PyTorch")
    packed = {
        rank: random_adapter(layout, rank, torch.bfloat16).cuda() for rank in (1, 4, 8, 16, 32, 64, 128, 256)
    }
    for case, (adapters, rows) in CASES.items():
        for rank, one in packed.items():
            row(case, rank, *_measure(layout, one, rank, adapters, rows))


def _measure(
    layout: Layout, one: torch.Tensor, rank: int, adapters: int, rows: int
) -> tuple[float, float, float]:
    pool, dtype, addresses = one.repeat(adapters), torch.bfloat16, np.arange(adapters, dtype=np.int32)
    batch = replace(
        dummy_batch([rows] * adapters),
        adapters=addresses * (len(one) // UNIT),
        lora_ranks=0 * addresses + rank,
    )
    capacity = BackendConfig(pool.device, dtype, layout.heads, frozenset([0]), 256, 1024, layout.entries, 0)
    step, plain = (
        TritonBackend(capacity, pool=pool).begin(batch),
        RowAdapters(batch, pool, dtype, layout.entries),
    )
    products = []
    for stack in layout.stacks.values():
        widths = tuple(len(part.rows) for part in stack.parts)
        x = torch.randn(adapters * rows, len(stack.parts[0].columns), dtype=dtype, device=pool.device)
        products.append((x, Linear(x, None, widths, stack.entry), x.new_zeros(len(x), sum(widths))))

    def kernels() -> None:
        assert step.lora
        for x, linear, out in products:
            lora.shrink(step.gpu, step.lora, x, linear)
            lora.expand(step.gpu, step.lora, out, linear, add=True)

    def pytorch() -> None:
        for product in products:
            plain.add(*product)

    # The adapters and the inputs are read once; the outputs are read and written.
    moved = len(pool) + sum(x.nbytes + 2 * out.nbytes for x, _, out in products)
    milliseconds = replay_ms(kernels, 3), moved / BYTES_PER_SECOND * 1e3, replay_ms(pytorch, 3)
    triton_us, floor_us, pytorch_us = (ms * 1e3 / LAYERS for ms in milliseconds)
    return triton_us, floor_us, pytorch_us
