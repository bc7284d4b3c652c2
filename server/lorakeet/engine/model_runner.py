"""One rank's shard of the model, with its KV cache, adapter memory and CUDA graphs. It runs batches."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm import tqdm

from lorakeet.adapters.base import BaseModelView
from lorakeet.adapters.store import AdapterMemory
from lorakeet.adapters.threads import prioritize_step_loop
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.embedding_head import EmbeddingAndHead
from lorakeet.engine.token_counts import TokenCounts
from lorakeet.engine.warmup import dummy_batch, dummy_sampling, warmup_batches
from lorakeet.kernels.backend import Backend, BackendConfig, GraphKey
from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.packed import ENTRY
from lorakeet.kernels.pytorch.backend import TorchBackend
from lorakeet.models.decoder import Decoder, OutputRows
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.weights import Checkpoint, RandomWeights

logger = logging.getLogger(__name__)

_MIN_SKIPPED_ROWS = 32
"""With fewer rows to skip in the last layer, preparing a second batch costs more than it saves."""


def _choose_backend(config: EngineConfig, backend_config: BackendConfig) -> Backend:
    if config.backend == "torch" or (config.backend == "auto" and backend_config.device.type == "cpu"):
        return TorchBackend(backend_config)
    from lorakeet.kernels.triton.backend import TritonBackend  # A CPU install may have no Triton.

    return TritonBackend(backend_config)


def device_for(config: EngineConfig, layout: Layout, budget: Budget) -> torch.device:
    if budget.device_type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", 0 if config.share_gpu else layout.tp_rank)


@contextlib.contextmanager
def _timed(stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.info("%s took %.1f s", stage, time.perf_counter() - start)


class ModelRunner:
    def __init__(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._layout, self._enforce_eager = layout, config.enforce_eager
        self.device = device_for(config, layout, budget)
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            torch.cuda.set_device(self.device)
        if config.threads:
            self.set_threads(config.threads)
        with contextlib.suppress(RuntimeError):  # It can be set only once in a process.
            torch.set_num_interop_threads(1)
        backend_config = BackendConfig(
            device=self.device,
            dtype=budget.dtype,
            cache_specs=tuple(budget.num_blocks),
            max_num_seqs=budget.max_num_seqs,
            max_model_len=budget.max_model_len,
            num_modules=layout.entries,
            pool_bytes=budget.adapter_device_bytes,
            state_spec=layout.state_spec,
        )
        self.backend = _choose_backend(config, backend_config)
        self.store = AdapterMemory(
            layout, budget.dtype, self.backend.pool, budget.adapter_host_bytes, config.model_name
        )
        weights = RandomWeights() if config.random_weights else Checkpoint(Path(config.model), layout.spec)
        if layout.spec.quantization and layout.tp_rank == 0:
            logger.info("The weights are %s", layout.spec.quantization)
        with _timed("Loading weights"):
            self.model = load_decoder(layout, weights, budget.requested_model_len, budget.dtype, self.device)
        if is_cuda and layout.spec.quantization:
            torch.cuda.empty_cache()  # Of the copies that repacking made.
        self.store.base = BaseModelView(weights, self.model.linears, torch.cuda.Stream() if is_cuda else None)
        self.caches = self.model.allocate_caches(budget.num_blocks, budget.num_state_slots)
        self._embedding_head = EmbeddingAndHead(self.model, self.backend)
        self._graph_input = self.model.embedding.new_zeros(budget.max_num_seqs, layout.spec.hidden_size)
        self._graphs: dict[GraphKey, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._one_decode = dummy_batch([1], len(budget.num_blocks))
        self._last_batch, self._last_hidden = self._one_decode, self._graph_input[:1]
        self._kept_rows: Ints | None = None
        """The rows of the last batch that `_last_hidden` holds, unless it holds all."""
        if is_cuda and self.backend.name == "triton":
            self._warm_up(budget)
        self.store.pinned.result()
        prioritize_step_loop()

    def forward(self, batch: Batch, all_logits: bool) -> None:
        """Launches the batch, and returns without waiting for the device.

        Without `all_logits`, only each sequence's last row may be asked for its logits.
        """
        if self._layout.tp_size > 1:
            distributed.broadcast(self.backend.sampled_tokens, 0)
        if all_logits or len(batch.token_ids) - len(batch.query_lens) < _MIN_SKIPPED_ROWS:
            self._run(self.model, batch, None if self._enforce_eager else self.backend.graph_key(batch))
        else:
            self._run_for_last_tokens(batch)

    def logits(self, rows: list[int] | None) -> Tensor:
        """Of some rows of the last batch, or of all."""
        if rows is not None and self._kept_rows is not None:
            rows = np.searchsorted(self._kept_rows, rows).tolist()
        return self._embedding_head.logits(self._last_hidden, self._last_batch, rows)

    def set_threads(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def close(self) -> None:
        """NCCL's communicator cannot be destroyed while a graph that has captured it exists."""
        self.store.close()
        if self._graphs:
            torch.cuda.synchronize(self.device)
        for graph, _ in self._graphs.values():
            graph.reset()
        self._graphs.clear()

    def _run(self, model: Decoder, batch: Batch, key: GraphKey | None) -> None:
        num_rows, ops = len(batch.token_ids), self.backend.prepare(batch, key)
        x = (
            self._graph_input[: key.batch_size]
            if key
            else self._graph_input.new_empty(num_rows, self._layout.spec.hidden_size)
        )
        self._embedding_head.embed(ops, batch, x)
        if key in self._graphs:
            graph, hidden = self._graphs[key]
            graph.replay()
        else:
            hidden = model.forward(ops, x, self.caches)
        self._last_batch, self._last_hidden = batch, hidden[:num_rows]
        self._kept_rows = None

    def _run_for_last_tokens(self, batch: Batch) -> None:
        ops, last_tokens = self.backend.prepare(batch), batch.last_tokens()
        outputs = OutputRows(
            self.backend.upload(torch.from_numpy(batch.last_rows)), self.backend.prepare(last_tokens)
        )
        x = self._graph_input.new_empty(len(batch.token_ids), self._layout.spec.hidden_size)
        self._embedding_head.embed(ops, batch, x)
        self._last_batch, self._last_hidden = last_tokens, self.model.forward(ops, x, self.caches, outputs)
        self._kept_rows = batch.last_rows

    def _warm_up(self, budget: Budget) -> None:
        self.backend.pool[: self._layout.entries * ENTRY.itemsize] = 0
        keys = () if self._enforce_eager else self.backend.graph_keys
        batches = warmup_batches(
            keys,
            num_cache_groups=len(budget.num_blocks),
            max_model_len=budget.max_model_len,
            max_num_batched_tokens=budget.max_num_batched_tokens,
        )
        short_model = self.model.truncated_for_warmup()
        token_counts = TokenCounts(self.backend, 1, self._layout.spec.vocab_size).table
        # Graphs are captured on a stream of their own, which cuBLAS and NCCL must have seen before.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            with _timed("Compiling kernels"), self.backend.compile_only(torch.get_num_threads()):
                self.backend.sample(self.logits(None), dummy_sampling(), token_counts)
                for batch, key in tqdm(batches, "Compiling kernels", disable=None, leave=False):
                    self._run(short_model, batch, key)
            with _timed("Loading kernels"):
                for batch, key in tqdm(batches, "Loading kernels", disable=None, leave=False):
                    self._run(short_model, batch, key)
                    logits = self.logits(None if len(batch.token_ids) <= budget.max_num_seqs else [0])
                self.backend.sample(logits[:1], dummy_sampling(), token_counts)
            with _timed("Waiting for pinned memory"):
                self.store.pinned.result()
            stream.synchronize()
            torch.cuda.empty_cache()
            with _timed("Capturing graphs"):
                self._capture(keys)
        torch.cuda.synchronize()
        # This creates cuBLAS's workspace on the default stream, so that the first request need not.
        self._run_for_last_tokens(dummy_batch([min(2, budget.max_model_len)], len(budget.num_blocks)))

    def _capture(self, keys: Sequence[GraphKey]) -> None:
        memory_pool = torch.cuda.graph_pool_handle()
        # The largest goes first, so that the others reuse the memory that it allocated.
        for key in tqdm(sorted(keys, reverse=True), "Capturing graphs", disable=None, leave=False):
            ops, graph = self.backend.prepare(self._one_decode, key), torch.cuda.CUDAGraph()
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            hidden = self.model.forward(ops, self._graph_input[: key.batch_size], self.caches)
            graph.capture_end()
            self._graphs[key] = graph, hidden
            self._run(self.model, self._one_decode, key)  # A graph's first replay is slow.
