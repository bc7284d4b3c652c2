"""The Triton back end: plans a batch on the host, and uploads the plan in one piece."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.backend import BackendConfig, GraphKey
from lorakeet.kernels.batch import NO_ADAPTER, Batch, Ints
from lorakeet.kernels.kv_cache import blocks_for
from lorakeet.kernels.sampling import SamplingMetadata
from lorakeet.kernels.triton import lora, lora_plan, sampling
from lorakeet.kernels.triton.adapter_table import RowAdapters
from lorakeet.kernels.triton.attention import PagedAttention
from lorakeet.kernels.triton.attention_decode import SPLIT_COLUMNS
from lorakeet.kernels.triton.delta.decode import DECODE_COLUMNS
from lorakeet.kernels.triton.delta.launch import GatedDelta
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora_plan import DECODE, HIGH_RANK, MAX_MODULES, WORK_COLUMNS, LoraWork, Tiling
from lorakeet.kernels.triton.ops import TritonOps
from lorakeet.kernels.triton.transfer import Uploader, padded

_GRAPH_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
_FEW_JOBS, _FEW_ROWS = 2, 64
"""A batch with at most this many LoRA jobs and rows has the LoRA load "few"."""


def _max_graph_jobs(batch_size: int) -> int:
    """Enough for every row to have its own adapter of rank 256. A batch with more runs eagerly."""
    return max(16 * batch_size, 128)


class TritonBackend:
    name = "triton"

    def __init__(self, config: BackendConfig, gpu: Gpu | None = None, pool: Tensor | None = None) -> None:
        self._config, device = config, config.device
        self.gpu = gpu or Gpu.of(device, config.dtype)
        self.sampled_tokens = torch.zeros(config.max_num_seqs, dtype=torch.int64, device=device)
        self.pool = torch.empty(config.pool_bytes, dtype=torch.uint8, device=device) if pool is None else pool
        self._pool_elements = self.pool.view(config.dtype)
        self._attention_groups = [
            PagedAttention(self.gpu, group, spec, config.dtype, config.max_num_seqs, device)
            for group, spec in enumerate(config.cache_specs)
        ]
        self._delta = GatedDelta(self.gpu, config.state_spec, config.dtype) if config.state_spec else None
        self._uploader = Uploader(self.gpu, device)
        self._lora_stream = torch.get_device_module("cuda" if self.pool.is_cuda else "cpu").Stream()
        self._graph_sizes = sorted({min(size, config.max_num_seqs) for size in _GRAPH_SIZES})
        self.graph_keys: Sequence[GraphKey] = [
            GraphKey(size, "base", False) for size in self._graph_sizes
        ] + [
            GraphKey(size, lora_load, has_dora_bias_or_norm)
            for size in self._graph_sizes
            for lora_load in ("few", "many")
            for has_dora_bias_or_norm in (False, True)
            if lora_load == "many" or size <= _FEW_ROWS
        ]
        self._graph_tables = torch.empty(self._max_graph_words(), dtype=torch.int32, device=device)
        self._graph_shrunk = self._new_shrunk(_max_graph_jobs(self._graph_sizes[-1]), DECODE)

    def graph_key(self, batch: Batch) -> GraphKey | None:
        if batch.has_prefill or batch.num_decodes > self._graph_sizes[-1]:
            return None
        size = self._graph_sizes[bisect_left(self._graph_sizes, batch.num_decodes)]
        if not batch.has_adapter:
            return GraphKey(size, "base", False)
        num_jobs = lora_plan.count_jobs(batch, DECODE)
        if num_jobs > _max_graph_jobs(size):
            return None
        few = num_jobs <= _FEW_JOBS and size <= _FEW_ROWS
        return GraphKey(size, "few" if few else "many", batch.has_dora_bias_or_norm)

    def prepare(self, batch: Batch, graph: GraphKey | None = None) -> TritonOps:
        graph_size = graph.batch_size if graph else None
        has_lora = graph.lora_load != "base" if graph else batch.has_adapter
        tiling = lora_plan.choose_tiling(batch, max(self._config.max_num_seqs, 256))
        tables = {
            "token_ids": padded(batch.token_ids, graph_size),
            "positions": padded(batch.rope_positions(), graph_size),
        }
        first_entry = 0
        for attention, block_tables in zip(self._attention_groups, batch.block_tables, strict=True):
            tables |= attention.plan(batch, first_entry, graph_size)
            first_entry += len(block_tables.blocks)
        if self._delta:
            tables |= self._delta.plan(batch, graph_size)
        if has_lora:
            tables |= self._plan_lora(batch, tiling, graph_size)
        # This goes last, since it is the one table whose length differs between replays of a graph.
        tables["block_tables"] = np.concatenate([group.blocks for group in batch.block_tables])
        uploaded = self._uploader.upload_tables(tables, self._graph_tables if graph else None)
        work = None
        if has_lora:
            work = LoraWork(
                tiling=tiling,
                max_rank=int(batch.lora_ranks.max()),
                counts=uploaded["lora_counts"],
                tiles=uploaded["lora_tiles"],
                jobs=uploaded["lora_jobs"],
                row_adapters=uploaded["row_adapters"],
                shrunk=self._graph_shrunk if graph else self._new_shrunk(len(tables["lora_jobs"]), tiling),
                pool=self._pool_elements,
                barriers=uploaded["lora_barriers"],
            )
        has_vectors = (graph or batch).has_dora_bias_or_norm
        return TritonOps(
            gpu=self.gpu,
            attention_groups=self._attention_groups,
            delta=self._delta,
            sampled_tokens=self.sampled_tokens,
            tables=uploaded,
            lora=work,
            row_adapters=RowAdapters(work.row_adapters, work.pool) if work and has_vectors else RowAdapters(),
            graph=graph,
            lora_stream=self._lora_stream,
        )

    def compile_only(self, threads: int) -> AbstractContextManager[None]:
        return self.gpu.compile_only(threads)

    def upload(self, values: Tensor) -> Tensor:
        return self._uploader.upload(values)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, token_counts: Tensor) -> Tensor:
        sampling.sample(self.gpu, self._uploader, logits, metadata, token_counts, self.sampled_tokens)
        return self.sampled_tokens[: len(logits)]

    def _plan_lora(self, batch: Batch, tiling: Tiling, graph_size: int | None) -> dict[str, Ints]:
        tiles, jobs = lora_plan.plan(batch, tiling)
        return {
            "lora_counts": np.array([len(tiles), len(jobs)], np.int32),
            "lora_tiles": padded(tiles, graph_size),
            "lora_jobs": padded(jobs, _max_graph_jobs(graph_size) if graph_size else max(len(jobs), 1)),
            "row_adapters": padded(batch.row_adapters, graph_size, NO_ADAPTER),
            "lora_barriers": np.zeros(self._config.num_modules, np.int32),
        }

    def _new_shrunk(self, num_jobs: int, tiling: Tiling) -> Tensor:
        """K splits are float32, and never make more items than there are programs."""
        num_shrinks = MAX_MODULES * num_jobs
        if tiling == HIGH_RANK:
            return self._pool_elements.new_empty(num_shrinks, *tiling)
        num_items = max(num_shrinks, lora.shrink_programs(self.gpu, tiling), self.gpu.num_sms)
        return self.pool.new_empty(num_items, *tiling, dtype=torch.float32)

    def _max_graph_words(self) -> int:
        """An upper bound on the tables of any batch that replays a graph, with their alignment."""
        size = self._graph_sizes[-1]
        words = (3 + WORK_COLUMNS.value) * size + WORK_COLUMNS.value * _max_graph_jobs(size)
        for attention in self._attention_groups:
            words += size * (1 + blocks_for(self._config.max_model_len))
            words += SPLIT_COLUMNS.value * attention.decode.max_splits(size) + 8
        if self._delta:
            words += DECODE_COLUMNS.value * size
        return int(words) + self._config.num_modules + 64
