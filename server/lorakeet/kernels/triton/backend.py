"""The Triton back end: a batch's tables go to the device in one piece, and the kernels read them there."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.backend import BackendConfig, GraphKey, SamplingMetadata
from lorakeet.kernels.batch import NO_ADAPTER, Batch, Ints
from lorakeet.kernels.triton import lora, sampling
from lorakeet.kernels.triton.adapter_table import RowAdapterTable
from lorakeet.kernels.triton.attention_launch import PagedAttention
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import LoraWork
from lorakeet.kernels.triton.ops import TritonOps
from lorakeet.kernels.triton.transfer import Transfers

DECODE_TILE, PREFILL_TILE = 16, 64
_GRAPH_ROWS = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
_FEW_JOBS, _FEW_ROWS = 2, 64
"""Up to this much LoRA work, in up to this many rows, has graphs of its own."""


def _graph_jobs(rows: int) -> int:
    """Room for every row to bring its own adapter of rank 256. More runs without a graph."""
    return max(16 * rows, 128)


def _padded(table: Ints, length: int | None, fill: int = 0) -> Ints:
    if length is None:
        return table
    whole = np.full((length, *table.shape[1:]), fill, np.int32)
    whole[: len(table)] = table
    return whole


class TritonBackend:
    name = "triton"

    def __init__(self, capacity: BackendConfig, gpu: Gpu | None = None, pool: Tensor | None = None) -> None:
        self._capacity, device = capacity, capacity.device
        self.gpu = gpu or Gpu.of(device, capacity.dtype)
        self.sampled_tokens = torch.zeros(capacity.sequences, dtype=torch.int64, device=device)
        self.pool = (
            torch.empty(capacity.pool_bytes, dtype=torch.uint8, device=device) if pool is None else pool
        )
        self._values = self.pool.view(capacity.dtype)
        self._attention = PagedAttention(self.gpu, capacity.heads, capacity.sequences, self._values)
        self._transfers = Transfers(self.gpu)
        self._side = torch.get_device_module("cuda" if self.pool.is_cuda else "cpu").Stream()
        self._sizes = sorted({min(rows, capacity.sequences) for rows in _GRAPH_ROWS})
        self.graphs: Sequence[GraphKey] = [GraphKey(rows, "base", False) for rows in self._sizes] + [
            GraphKey(rows, load, has_dora_bias_or_norm)
            for rows in self._sizes
            for load in ("few", "many")
            for has_dora_bias_or_norm in (False, True)
            if load == "many" or rows <= _FEW_ROWS
        ]
        rows, jobs = self._sizes[-1], _graph_jobs(self._sizes[-1])
        pieces = len(capacity.windows) * (rows + self._attention.spare_pieces)
        words = 8 * rows + 4 * jobs + 8 * pieces + capacity.modules + capacity.pages + 64
        self._graph_tables = torch.empty(words, dtype=torch.int32, device=device)
        self._graph_low = self._low(jobs, DECODE_TILE)

    def graph_for(self, batch: Batch) -> GraphKey | None:
        if batch.num_decodes < len(batch.query_lens) or batch.num_decodes > self._sizes[-1]:
            return None
        rows = self._sizes[bisect_left(self._sizes, batch.num_decodes)]
        if not batch.has_adapter:
            return GraphKey(rows, "base", False)
        _, counts, _, ranks = batch.runs()
        jobs = (-counts // DECODE_TILE * (-ranks // lora.RANKS.value)).sum()
        if jobs > _graph_jobs(rows):
            return None
        return GraphKey(
            rows, "few" if jobs <= _FEW_JOBS and rows <= _FEW_ROWS else "many", batch.has_dora_bias_or_norm
        )

    def begin(self, batch: Batch, graph: GraphKey | None = None) -> TritonOps:
        capacity, attention = self._capacity, self._attention
        rows = graph.rows if graph else None
        has_lora, has_dora_bias_or_norm = (
            (graph.load != "base", graph.has_dora_bias_or_norm)
            if graph
            else (batch.has_adapter, batch.has_dora_bias_or_norm)
        )
        positions, slots = batch.positions_and_slots()
        tables = {
            "tokens": _padded(batch.token_ids, rows),
            "positions": _padded(positions, rows),
            "slots": _padded(slots, rows, -1),
            "extends": attention.prefill_tiles(batch),
        }
        for window in capacity.windows:
            pieces = attention.decode_pieces(batch, window)
            tables[f"pieces/{window}"] = _padded(pieces, rows and rows + attention.spare_pieces)
        tile = DECODE_TILE if len(batch.token_ids) <= max(capacity.sequences, 256) else PREFILL_TILE
        if has_lora:
            tiles, jobs = lora.plan(batch, tile)
            tables["work"] = np.array([len(tiles), len(jobs)], np.int32)
            tables["tiles"] = _padded(tiles, rows)
            tables["jobs"] = _padded(jobs, _graph_jobs(rows) if rows else max(len(jobs), 1))
            tables["adapters"] = _padded(batch.row_adapters, rows, NO_ADAPTER)
            tables["arrivals"] = np.zeros(capacity.modules, np.int32)
        # Last, since it alone changes its length from one replay of a graph to the next.
        tables["pages"] = batch.block_tables
        sent = self._send(tables, self._graph_tables if graph else None)
        work = None
        if has_lora:
            low = self._graph_low if graph else self._low(len(tables["jobs"]), tile)
            work = LoraWork(
                sent["work"], sent["tiles"], sent["jobs"], low, self._values, sent["arrivals"], tile
            )
        owners = (
            RowAdapterTable(sent["adapters"], self._values) if has_dora_bias_or_norm else RowAdapterTable()
        )
        return TritonOps(
            self.gpu, capacity.heads, attention, self.sampled_tokens, sent, work, owners, graph, self._side
        )

    def compiling(self, threads: int) -> AbstractContextManager[None]:
        return self.gpu.compiling(threads)

    def upload(self, values: Tensor) -> Tensor:
        return self._transfers.copy(values, torch.empty_like(values, device=self._capacity.device))

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        return sampling.sample(self.gpu, logits, metadata)

    def _low(self, jobs: int, rows: int) -> Tensor:
        items = max(3 * jobs, lora.shrink_programs(self.gpu, rows), self.gpu.num_sms)
        return self.pool.new_empty(items, rows, lora.RANKS.value, dtype=torch.float32)

    def _send(self, tables: dict[str, Ints], room: Tensor | None) -> dict[str, Tensor]:
        """Each table starts on 16 bytes: Triton would compile a kernel again for another alignment."""
        bounds = np.cumsum([0, *(-(-table.size // 4) * 4 for table in tables.values())]).tolist()
        words = np.empty(bounds[-1], np.int32)
        for start, table in zip(bounds, tables.values(), strict=False):
            words[start : start + table.size] = table.ravel()
        source = torch.from_numpy(words)
        sent = self.upload(source) if room is None else self._transfers.copy(source, room[: len(words)])
        return {
            name: sent[start : start + table.size].view(table.shape)
            for start, (name, table) in zip(bounds, tables.items(), strict=False)
        }
