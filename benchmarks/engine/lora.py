"""Shrink and expand alone, on the four projections of an 8B layer, against their floors and PyTorch."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.engine.floors import BYTES_PER_SECOND
from benchmarks.engine.session import Session
from lorakeet.engine.tuning.step_bench import random_adapter, replay_ms
from lorakeet.engine.warmup import dummy_batch
from lorakeet.kernels.backend import BackendConfig, Linear
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.packed import UNIT
from lorakeet.kernels.pytorch.lora import BatchAdapters
from lorakeet.kernels.triton import lora, lora_high_rank
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.lora_plan import HIGH_RANK
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

LAYERS = 4
CASES = {"decode, 32 rows of 32 adapters": (32, 1), "prefill, 16 adapters of 512 rows": (16, 512)}


def run(session: Session) -> None:
    session.stop()
    spec = read_spec(session.model)
    layout = Layout(replace(spec, layers=spec.layers[:LAYERS]))
    row = session.table("LoRA for one layer, µs", "case", "rank", "Triton", "floor", "PyTorch")
    packed = {
        rank: random_adapter(layout, rank, torch.bfloat16).cuda() for rank in (1, 4, 8, 16, 32, 64, 128, 256)
    }
    for case, (adapters, rows) in CASES.items():
        for rank, one in packed.items():
            row(case, rank, *_measure(layout, one, rank, adapters, rows))


def _measure(
    layout: Layout, packed: torch.Tensor, rank: int, adapters: int, rows: int
) -> tuple[float, float, float]:
    pool, dtype = packed.repeat(adapters), torch.bfloat16
    addresses = np.arange(adapters, dtype=np.int32) * (len(packed) // UNIT)
    batch = replace(dummy_batch([rows] * adapters, lora_rank=rank), adapters=addresses)
    config = BackendConfig(
        device=pool.device,
        dtype=dtype,
        cache_specs=(CacheSpec(layout.heads, dtype),),
        max_num_seqs=256,
        max_model_len=rows,
        num_modules=layout.entries,
        pool_bytes=0,
    )
    ops, reference = (
        TritonBackend(config, pool=pool).prepare(batch),
        BatchAdapters(batch, pool, dtype, layout.entries),
    )
    matmuls = []
    for stack in layout.stacks.values():
        sizes = tuple(len(part.rows) for part in stack.parts)
        x = torch.randn(adapters * rows, len(stack.parts[0].columns), dtype=dtype, device=pool.device)
        matmuls.append((x, Linear(x, None, sizes, stack.entry), x.new_zeros(len(x), sum(sizes))))

    def kernels() -> None:
        assert ops.lora
        module = lora_high_rank if ops.lora.tiling == HIGH_RANK else lora
        for x, linear, out in matmuls:
            module.shrink(ops.gpu, ops.lora, x, linear)
            module.expand(ops.gpu, ops.lora, out, linear)

    def pytorch() -> None:
        for x, linear, out in matmuls:
            reference.add(x, linear, out)

    # The adapters and the inputs are read once; the outputs are read and written.
    moved = len(pool) + sum(x.nbytes + 2 * out.nbytes for x, _, out in matmuls)
    milliseconds = replay_ms(kernels, 3), moved / BYTES_PER_SECOND * 1e3, replay_ms(pytorch, 3)
    triton_us, floor_us, pytorch_us = (ms * 1e3 / LAYERS for ms in milliseconds)
    return triton_us, floor_us, pytorch_us
