"""Attention for one cache group: plans a batch's decodes and prefills, and launches their kernels."""

import torch
from torch import Tensor

from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.triton.attention_decode import DecodeAttention
from lorakeet.kernels.triton.attention_prefill import PagedPrefill
from lorakeet.kernels.triton.attention_prefill_tma import TmaPrefill
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.transfer import padded


class PagedAttention:
    def __init__(
        self, gpu: Gpu, group: int, spec: CacheSpec, max_num_seqs: int, device: torch.device
    ) -> None:
        self.heads, self._group = spec.heads, group
        self.decode = DecodeAttention(gpu, spec, max_num_seqs, device)
        self._paged_prefill = PagedPrefill(gpu, spec)
        tma_config = None if spec.heads.latent_dim else gpu.configs.get(f"prefill_tma/{spec.heads.head_dim}")
        self._tma_prefill = TmaPrefill(gpu, spec, tma_config) if tma_config else None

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
            if tma_plan := self._tma_prefill and self._tma_prefill.plan(batch, block_tables):
                tables[f"tiles/{group}"], tables[f"gather/{group}"] = tma_plan
            else:
                tables[f"tiles/{group}"] = self._paged_prefill.plan(batch, table_offsets)
        return tables

    def forward(self, q: Tensor, q_rope: Tensor | None, cache: Tensor, tables: dict[str, Tensor]) -> Tensor:
        """q and the result are [rows, heads, v_head_dim]. Only MLA has `q_rope`."""
        out, block_tables = q.new_empty(q.shape), tables["block_tables"]
        splits, tiles, gather = (
            tables.get(f"{name}/{self._group}") for name in ("splits", "tiles", "gather")
        )
        if splits is not None:
            self.decode.run(
                splits=splits, block_tables=block_tables, q=q, q_rope=q_rope, cache=cache, out=out
            )
        if self._tma_prefill and tiles is not None and gather is not None:
            self._tma_prefill.run(tiles=tiles, gather=gather, q=q, cache=cache, out=out)
        elif tiles is not None:
            self._paged_prefill.run(
                tiles=tiles, block_tables=block_tables, q=q, q_rope=q_rope, cache=cache, out=out
            )
        return out
