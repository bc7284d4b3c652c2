"""Rotary embedding and paged attention."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakeet.kernels.backend import AttentionHeads
from lorakeet.kernels.batch import BLOCK_SIZE, Batch, Ints


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """x is [rows, heads, size]; angles is [rows, n], cosines then sines, for the first n of a head."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


class PagedAttention:
    """Works out once, for all layers, which cache rows each group of sequences gathers."""

    def __init__(self, batch: Batch, heads: AttentionHeads, window: int, device: torch.device) -> None:
        self._batch, self._heads, self._device = batch, heads, device
        self._window = window or int(batch.seq_lens.max())
        self._written = self._cache_rows(batch.positions_and_slots()[1][:, None]).flatten()
        # Decodes are padded to the longest of their group, so a group's lengths are within a factor of two.
        sizes = np.log2(np.maximum(batch.seq_lens[: batch.num_decodes].clip(max=self._window), 64)).astype(
            int
        )
        groups = [np.flatnonzero(sizes == size).astype(np.int32) for size in np.unique(sizes)]
        groups += [np.array([index], np.int32) for index in range(batch.num_decodes, len(batch.query_lens))]
        self._groups = [self._group(members) for members in groups]

    def _cache_rows(self, slots: Ints) -> Tensor:
        """[n, tokens] slots as [n, kv heads, tokens] rows of a cache that is flattened to [rows, size]."""
        slot = torch.from_numpy(slots).to(self._device).long()[:, None]
        head = torch.arange(self._heads.num_kv_heads, device=self._device)[:, None]
        return (slot // BLOCK_SIZE * self._heads.num_kv_heads + head) * BLOCK_SIZE + slot % BLOCK_SIZE

    def _group(self, members: Ints) -> tuple[Tensor, Tensor, Tensor]:
        batch = self._batch
        offsets = np.arange(batch.query_lens[members[0]])
        earliest = np.maximum(batch.context_lens[members] - self._window + 1, 0)
        keys = earliest[:, None] + np.arange((batch.seq_lens[members] - earliest).max())
        # Padding repeats a sequence's own last token: stale memory might hold a NaN, which no mask hides.
        held = np.minimum(keys, batch.seq_lens[members, None] - 1)
        slots = (
            batch.block_tables[batch.first_pages[members, None] + held // BLOCK_SIZE] * BLOCK_SIZE
            + held % BLOCK_SIZE
        )
        ages = (batch.context_lens[members, None] + offsets)[:, None, :, None] - keys[:, None, None]
        visible = (ages >= 0) & (ages < self._window)
        rows = batch.query_starts[members, None] + offsets
        return (
            torch.from_numpy(rows).to(self._device),
            self._cache_rows(slots).flatten(),
            torch.from_numpy(visible).to(self._device),
        )

    def store(self, cache: Tensor, *keys_and_values: Tensor) -> None:
        for half, new in zip(cache, keys_and_values, strict=True):
            half.view(-1, self._heads.head_dim).index_copy_(0, self._written, new.flatten(0, 1))

    def attend(self, queries: Tensor, cache: Tensor) -> Tensor:
        heads = self._heads
        out = queries.new_empty(len(queries), heads.num_heads, heads.v_head_dim)
        for rows, gathered, visible in self._groups:
            halves = [
                half.view(-1, heads.head_dim)
                .index_select(0, gathered)
                .view(len(rows), heads.num_kv_heads, -1, heads.head_dim)
                for half in cache
            ]
            keys, values = halves[0], halves[-1][..., : heads.v_head_dim]
            grouped = queries[rows].transpose(1, 2)
            shape = (*grouped.shape[:-1], heads.v_head_dim)
            if rows.shape[1] == 1:
                # The queries that share a KV head pose as one head's rows, so that its keys are read once.
                grouped = grouped.reshape(len(rows), heads.num_kv_heads, -1, heads.head_dim)
            out[rows] = self._mix(grouped, keys, values, visible).reshape(shape).transpose(1, 2)
        return out

    def _mix(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        scale, cap = self._heads.scale, self._heads.softcap
        if not cap:
            return scaled_dot_product_attention(queries, keys, values, visible, scale=scale, enable_gqa=True)
        products = queries.unflatten(1, (self._heads.num_kv_heads, -1)) @ keys[:, :, None].mT
        scores: Tensor = (products.float() * (scale / cap)).tanh() * cap
        weights = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1)
        return weights.to(values.dtype) @ values[:, :, None]
