"""One rank's share of the model, its KV cache and its adapters: runs the batches that it is given."""

from bisect import bisect_left
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm import tqdm

from lorakeet.adapters.store import AdapterStore
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.kernels.backend import Backend, Capacity
from lorakeet.kernels.batch import NO_ADAPTER, PAGE, Batch
from lorakeet.kernels.packed import ENTRY
from lorakeet.kernels.pytorch.backend import TorchBackend
from lorakeet.models.decoder import load_decoder
from lorakeet.models.layout import Layout
from lorakeet.models.weights import Checkpoint, RandomWeights

_MOST_GRAPH_ROWS = 512


def graph_sizes(max_sequences: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, _MOST_GRAPH_ROWS + 1, 16)]
    return sorted({min(size, max_sequences) for size in sizes})


def _choose_backend(config: EngineConfig, capacity: Capacity) -> Backend:
    if config.backend == "torch" or (config.backend == "auto" and capacity.device.type == "cpu"):
        return TorchBackend(capacity)
    from lorakeet.kernels.triton.backend import TritonBackend  # A CPU install may have no Triton.

    return TritonBackend(capacity)


def blank_batch(counts: list[int], lora: bool) -> Batch:
    """Sequences that all scribble on the first page, with an adapter at the start of the pool."""
    sizes = np.array(counts, np.int32)
    return Batch(
        tokens=np.zeros(sum(counts), np.int32),
        counts=sizes,
        cached=np.zeros_like(sizes),
        adapters=np.full_like(sizes, 0 if lora else NO_ADAPTER),
        ranks=np.full_like(sizes, lora),
        pages=np.zeros((-(-sizes // PAGE)).sum(), np.int32),
    )


class Runner:
    def __init__(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._layout = layout
        self.device = (
            torch.device("cuda", layout.rank) if budget.device_type == "cuda" else torch.device("cpu")
        )
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if config.threads:
            self.set_threads(config.threads)
        pages = budget.max_sequences * -(-budget.max_model_len // PAGE)
        capacity = Capacity(
            *(self.device, budget.dtype, layout.heads, budget.max_sequences, pages),
            *(len(layout.parts), budget.adapter_device_bytes),
        )
        self.backend = _choose_backend(config, capacity)
        self.store = AdapterStore(layout, budget.dtype, self.backend.pool, budget.adapter_host_bytes)
        weights = RandomWeights() if config.random_weights else Checkpoint(Path(config.model))
        self.model = load_decoder(layout, weights, budget.max_model_len, budget.dtype, self.device)
        shape = (layout.spec.layers, 2, budget.pages, layout.heads.kv, PAGE, layout.heads.size)
        self.cache = torch.empty(shape, dtype=budget.dtype, device=self.device)
        self._sizes = graph_sizes(budget.max_sequences)
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._hidden = torch.empty(0)
        if self.device.type == "cuda" and self.backend.name == "triton":
            self._warm_up(budget, capture=not config.enforce_eager)
        self.store.pinned.result()

    def forward(self, batch: Batch) -> None:
        """Starts the batch, and returns without waiting for the device."""
        if self._layout.ranks > 1:
            distributed.broadcast(self.backend.drawn, 0)
        rows = len(batch.tokens)
        if self._graphs and rows <= self._sizes[-1] and self.backend.fits_graph(batch):
            size = self._sizes[bisect_left(self._sizes, rows)]
            graph, hidden = self._graphs[size, batch.has_lora]
            self.backend.begin(batch, size)
            graph.replay()
            self._hidden = hidden[:rows]
        else:
            self._hidden = self.model.forward(self.backend.begin(batch), self.cache)

    def logits(self, rows: list[int] | None) -> Tensor:
        """Of some rows of the last batch, or of all."""
        hidden = self._hidden if rows is None else self._hidden[self.backend.upload(torch.tensor(rows))]
        return self.model.logits(hidden)

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def _warm_up(self, budget: Budget, capture: bool) -> None:
        """Runs every class of batch once, so that no request waits for a kernel to compile."""
        self.backend.pool[: len(self._layout.parts) * ENTRY.itemsize] = 0
        lengths = sorted(
            {min(length, budget.max_model_len, budget.max_tokens) for length in self._lengths(budget)}
        )
        cases = [([length], lora) for length in lengths for lora in (False, True)]
        for counts, lora in tqdm(cases, "Compiling kernels", disable=None, leave=False):
            self.forward(blank_batch(counts, lora))
        self.logits([0])
        self.store.pinned.result()
        if capture:
            self._capture()

    def _lengths(self, budget: Budget) -> list[int]:
        return [1, 16, 32, 64, 128, 256, budget.max_tokens]

    def _capture(self) -> None:
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The largest first, so that the others fit into the memory that it took.
        cases = [(size, lora) for size in reversed(self._sizes) for lora in (True, False)]
        with torch.cuda.stream(stream):
            self.model.forward(self.backend.begin(blank_batch([1], True), self._sizes[-1]), self.cache)
            for size, lora in tqdm(cases, "Capturing graphs", disable=None, leave=False):
                step = self.backend.begin(blank_batch([1], lora), size)
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(memory, capture_error_mode="thread_local")
                self._graphs[size, lora] = graph, self.model.forward(step, self.cache)
                graph.capture_end()
        torch.cuda.synchronize()
