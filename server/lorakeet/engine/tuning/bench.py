"""A few layers of a model, with random weights and adapters, whose steps can be timed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.factors import LoraWeights
from lorakeet.adapters.match import Adapter
from lorakeet.adapters.pack import AdapterPacker
from lorakeet.adapters.tensors import LazyTensor
from lorakeet.kernels.backend import BackendConfig
from lorakeet.kernels.batch import BLOCK_SIZE, NO_ADAPTER, Batch
from lorakeet.kernels.packed import UNIT
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.weights import RandomWeights

CONTEXT, RANK, ADAPTERS, SEQUENCES = 576, 16, 32, 256
_WEIGHT_BYTES = 1 << 30
"""Far more than any card's cache holds."""


class Workload(NamedTuple):
    sequences: int
    adapted: int = 0
    """How many of them have an adapter."""
    prefill: bool = False


def replay_ms(run: Callable[[], object], repeats: int = 7) -> float:
    """The median time on the card, with no host in the way."""
    run()
    graph, stream = torch.cuda.CUDAGraph(), _capturing_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    marks = []
    for _ in range(repeats + 2):
        graph.replay()
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return float(np.median([before.elapsed_time(after) for before, after in pairwise(marks[1:])]))


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def random_adapter(layout: Layout, rank: int, dtype: torch.dtype) -> torch.Tensor:
    """Packed, on every projection."""

    def saved(*shape: int) -> LazyTensor:
        return LazyTensor("random", shape, dtype, lambda: torch.randn(shape) * 0.02)

    modules = {
        name: LoraWeights(saved(rank, shape[1]), saved(shape[0], rank), 1)
        for name, shape in layout.shapes.items()
    }
    packer = AdapterPacker(Adapter(LoraConfig(), modules, {}, None), layout, dtype, None)
    packer.write([packed := torch.empty(packer.metadata.units * UNIT, dtype=torch.uint8)], 4)
    return packed


class Bench:
    def __init__(self, whole: Layout, dtype: torch.dtype, device: torch.device) -> None:
        spec = replace(whole.spec, vocab_size=256)
        layer_bytes = Layout(spec, 0, whole.tp_size).parameters * dtype.itemsize // spec.num_layers
        layers = min(max(-(-_WEIGHT_BYTES // layer_bytes), 2), spec.num_layers)
        spec = replace(spec, num_layers=layers, windows=(0,) * layers, rotaries=spec.rotaries[:layers])
        if spec.experts:
            spec = replace(spec, experts=replace(spec.experts, layers=frozenset(range(layers))))
        layout = Layout(spec, 0, whole.tp_size)
        # One rank's share, run as if it were the only one.
        self._model = replace(
            load_decoder(layout, RandomWeights(), CONTEXT, dtype, device), layout=Layout(spec)
        )
        pages = SEQUENCES * CONTEXT // BLOCK_SIZE
        self._cache = self._model.embedding.new_empty(layers, *layout.heads.cache_shape(pages)).normal_()
        self._pool = random_adapter(layout, RANK, dtype).to(device).repeat(ADAPTERS)
        self._capacity = BackendConfig(
            device, dtype, layout.heads, frozenset([0]), SEQUENCES, pages, layout.entries, 0
        )
        self._input = self._cache.new_empty(16 * CONTEXT, spec.hidden_size).normal_()

    def step(self, gpu: Gpu, workload: Workload) -> Callable[[], object]:
        backend, batch = TritonBackend(self._capacity, gpu, self._pool), self._batch(workload)
        graph = backend.graph_for(batch)
        step, x = backend.begin(batch, graph), self._input[: graph.rows if graph else len(batch.token_ids)]

        def run() -> None:
            if step.lora:
                step.lora.arrivals.zero_()
            self._model.forward(replace(step), x.clone(), self._cache)

        return run

    def _batch(self, workload: Workload) -> Batch:
        sequences, adapted, prefill = workload
        adapters = np.full(sequences, NO_ADAPTER, np.int32)
        adapters[:adapted] = np.arange(adapted) % ADAPTERS * (len(self._pool) // ADAPTERS // UNIT)
        adapters.sort()
        counts = np.full_like(adapters, CONTEXT if prefill else 1)
        return Batch(
            token_ids=np.zeros(counts.sum(), np.int32),
            query_lens=counts,
            context_lens=CONTEXT - counts,
            adapters=adapters,
            lora_ranks=np.where(adapters == NO_ADAPTER, 0, RANK).astype(np.int32),
            block_tables=np.arange(sequences * CONTEXT // BLOCK_SIZE, dtype=np.int32),
        )
