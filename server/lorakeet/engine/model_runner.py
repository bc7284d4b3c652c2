"""One rank's share of the model, its KV cache and its adapters: runs the batches that it is given."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from lorakeet.adapters.base import BaseModelView
from lorakeet.adapters.store import AdapterMemory
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.embedding_head import EmbeddingAndHead
from lorakeet.engine.warmup import dummy_batch, warmup_batches
from lorakeet.kernels.backend import Backend, BackendConfig, GraphKey
from lorakeet.kernels.batch import BLOCK_SIZE, Batch
from lorakeet.kernels.packed import ENTRY
from lorakeet.kernels.pytorch.backend import TorchBackend
from lorakeet.models.decoder import Decoder
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder, windows
from lorakeet.models.weights import Checkpoint, RandomWeights

logger = logging.getLogger(__name__)

_SWITCH_SECONDS = 50e-6
"""How long the step loop may wait for the interpreter's lock while an adapter is read. Python's is 5 ms."""


def capacity_of(layout: Layout, budget: Budget, device: torch.device) -> BackendConfig:
    return BackendConfig(
        device=device,
        dtype=budget.dtype,
        heads=layout.heads,
        windows=frozenset(windows(layout, budget.max_model_len)),
        sequences=budget.max_num_seqs,
        pages=budget.max_num_seqs * -(-budget.max_model_len // BLOCK_SIZE),
        modules=layout.entries,
        pool_bytes=budget.adapter_device_bytes,
    )


def _choose_backend(config: EngineConfig, capacity: BackendConfig) -> Backend:
    if config.backend == "torch" or (config.backend == "auto" and capacity.device.type == "cpu"):
        return TorchBackend(capacity)
    from lorakeet.kernels.triton.backend import TritonBackend  # A CPU install may have no Triton.

    return TritonBackend(capacity)


@contextlib.contextmanager
def _timed(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.info("%s took %.1f s", stage, time.perf_counter() - start)


class ModelRunner:
    def __init__(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._layout, self._eager, cuda = layout, config.enforce_eager, budget.device_type == "cuda"
        gpu = 0 if config.share_gpu else layout.tp_rank
        self.device = torch.device("cuda", gpu) if cuda else torch.device("cpu")
        if cuda:
            torch.cuda.set_device(self.device)
        if config.threads:
            self.set_threads(config.threads)
        with contextlib.suppress(RuntimeError):  # It can be set only once in a process.
            torch.set_num_interop_threads(1)
        self.backend = _choose_backend(config, capacity_of(layout, budget, self.device))
        self.store = AdapterMemory(
            layout, budget.dtype, self.backend.pool, budget.adapter_host_bytes, config.model_name
        )
        weights = RandomWeights() if config.random_weights else Checkpoint(Path(config.model), layout.spec)
        with _timed("Loading weights"):
            self.model = load_decoder(layout, weights, budget.max_model_len, budget.dtype, self.device)
        self.store.base = BaseModelView(weights, self.model.linears, torch.cuda.Stream() if cuda else None)
        self.cache = self.model.embedding.new_empty(
            layout.spec.num_layers, *layout.heads.cache_shape(budget.pages)
        )
        self._embedding_head = EmbeddingAndHead(self.model, self.backend)
        self._graph_input = self.cache.new_zeros(budget.max_num_seqs, layout.spec.hidden_size)
        self._graphs: dict[GraphKey, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._batch, self._hidden = dummy_batch([1]), self._graph_input[:1]
        if cuda and self.backend.name == "triton" and not config.share_gpu:
            self._warm_up(budget)
        self.store.pinned.result()
        sys.setswitchinterval(_SWITCH_SECONDS)

    def forward(self, batch: Batch) -> None:
        """Starts the batch, and returns without waiting for the device."""
        if self._layout.tp_size > 1:
            distributed.broadcast(self.backend.sampled_tokens, 0)
        self._run(self.model, batch, None if self._eager else self.backend.graph_for(batch))

    def logits(self, rows: list[int] | None) -> Tensor:
        """Of some rows of the last batch, or of all."""
        return self._embedding_head.logits(self._hidden, self._batch, rows)

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def _run(self, model: Decoder, batch: Batch, graph: GraphKey | None) -> None:
        rows, step = len(batch.token_ids), self.backend.begin(batch, graph)
        x = (
            self._graph_input[: graph.rows]
            if graph
            else self.cache.new_empty(rows, self._layout.spec.hidden_size)
        )
        self._embedding_head.embed(step, batch, x)
        if graph in self._graphs:
            captured, hidden = self._graphs[graph]
            captured.replay()
        else:
            hidden = model.forward(step, x, self.cache)
        self._batch, self._hidden = batch, hidden[:rows]

    def _warm_up(self, budget: Budget) -> None:
        self.backend.pool[: self._layout.entries * ENTRY.itemsize] = 0
        graphs = () if self._eager else self.backend.graphs
        cases, short = warmup_batches(graphs, budget.max_model_len, budget.max_tokens), self.model.shortened()
        # Graphs are captured on a stream of their own, which the libraries must have seen before.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            with _timed("Compiling kernels"), self.backend.compiling(torch.get_num_threads()):
                for case in tqdm(cases, "Compiling kernels", disable=None, leave=False):
                    self._run(short, *case)
            with _timed("Loading kernels"):
                for case in tqdm(cases, "Loading kernels", disable=None, leave=False):
                    self._run(short, *case)
                    self.logits(None if len(case[0].token_ids) <= budget.max_num_seqs else [0])
            with _timed("Waiting for pinned memory"):
                self.store.pinned.result()
            stream.synchronize()
            torch.cuda.empty_cache()
            with _timed("Capturing graphs"):
                self._capture(graphs)
        torch.cuda.synchronize()
        self._run(self.model, dummy_batch([min(2, budget.max_model_len)]), None)

    def _capture(self, graphs: Sequence[GraphKey]) -> None:
        memory = torch.cuda.graph_pool_handle()
        # The largest first, so that the others fit into the memory that it took.
        for graph in tqdm(sorted(graphs, reverse=True), "Capturing graphs", disable=None, leave=False):
            step, captured = self.backend.begin(dummy_batch([1]), graph), torch.cuda.CUDAGraph()
            captured.capture_begin(memory, capture_error_mode="thread_local")
            hidden = self.model.forward(step, self._graph_input[: graph.rows], self.cache)
            captured.capture_end()
            self._graphs[graph] = captured, hidden
            self._run(self.model, dummy_batch([1]), graph)  # The first replay is slow.
