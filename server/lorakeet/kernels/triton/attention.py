"""Attention for one cache group: plans a batch's decodes and prefills, and launches their kernels."""

from typing import Any

import torch
from torch import Tensor

from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.triton.attention_decode import DecodeAttention
from lorakeet.kernels.triton.attention_prefill import PagedPrefill
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.hopper.attention import HopperPrefill, config_name
from lorakeet.kernels.triton.quantized.fp8 import as_bytes
from lorakeet.kernels.triton.transfer import padded


class PagedAttention:
    def __init__(
        self,
        gpu: Gpu,
        group: int,
        spec: CacheSpec,
        dtype: torch.dtype,
        max_num_seqs: int,
        device: torch.device,
    ) -> None:
        """`dtype` is the queries'."""
        self.heads, self._group = spec.heads, group
        self.decode = DecodeAttention(gpu, spec, dtype, max_num_seqs, device)
        name = config_name(spec)
        config = gpu.configs.get(name) if name and gpu.architecture == 90 else None
        self.prefill = HopperPrefill(gpu, spec, config) if config else PagedPrefill(gpu, spec, dtype)

    def plan(self, batch: Batch, first_entry: int, graph_size: int | None) -> dict[str, Ints]:
        """The tables that `forward` needs.

        This group's block tables start at `first_entry` of all groups'.
        """
        group, block_tables = self._group, batch.block_tables[self._group]
        table_offsets = block_tables.offsets + first_entry
        tables = {f"slot_mapping/{group}": padded(batch.slot_mapping(group), graph_size, -1)}
        if batch.num_decodes:
            splits = self.decode.plan(batch, table_offsets)
            tables[f"splits/{group}"] = padded(splits, graph_size and self.decode.max_splits(graph_size))
        if batch.has_prefill:
            tables[f"tiles/{group}"] = self.prefill.plan(batch, table_offsets)
        return tables

    def forward(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        cache: Tensor,
        tables: dict[str, Tensor],
        *,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """q and the result are [rows, heads, v_head_dim]. Only MLA has `q_rope`.

        `gates` has a factor for each element of the result, which takes its place.
        """
        out = q.new_empty(q.shape) if gates is None else gates
        common: dict[str, Any] = {
            "block_tables": tables["block_tables"],
            "q": q,
            "q_rope": q_rope,
            "cache": as_bytes(cache),
        }
        common |= {"out": out, "sinks": sinks, "gated": gates is not None}
        if (splits := tables.get(f"splits/{self._group}")) is not None:
            self.decode.run(splits=splits, **common)
        if (tiles := tables.get(f"tiles/{self._group}")) is not None:
            self.prefill.run(tiles=tiles, **common)
        return out
