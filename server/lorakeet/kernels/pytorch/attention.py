"""RoPE and paged attention."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.kv_cache import BLOCK_SIZE, CacheSpec
from lorakeet.kernels.quantized import FP8, from_fp8, to_fp8


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """x is [rows, heads, head_dim], and cos_sin [rows, rotary_dim]. The rest of a head passes through."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


class _Bucket(NamedTuple):
    """Sequences that are padded to one length, and go through one call of attention."""

    query_rows: Tensor
    """[sequences, queries]"""
    cache_rows: Tensor
    """[sequences * KV heads * keys]"""
    mask: Tensor
    """[sequences, 1, queries, keys]"""


class PagedAttention:
    """One batch's attention for one cache group. The gather indices are computed once, for all its layers."""

    def __init__(self, batch: Batch, cache_group: int, spec: CacheSpec, device: torch.device) -> None:
        self._batch, self._device = batch, device
        self._block_tables = batch.block_tables[cache_group]
        self.heads = spec.heads
        self._window = spec.window or int(batch.seq_lens.max())
        self._written_rows = self._cache_rows(batch.slot_mapping(cache_group)[:, None]).flatten()
        # Decodes are bucketed by length, so that padding at most doubles the work. A prefill stands alone.
        decode_lens = batch.seq_lens[: batch.num_decodes].clip(max=self._window)
        size_classes = np.log2(np.maximum(decode_lens, 64)).astype(int)
        buckets = [np.flatnonzero(size_classes == size).astype(np.int32) for size in np.unique(size_classes)]
        buckets += [np.array([index], np.int32) for index in range(batch.num_decodes, len(batch.query_lens))]
        self._buckets = [self._bucket(seq_indices) for seq_indices in buckets]

    def _cache_rows(self, slots: Ints) -> Tensor:
        """From slots [n, tokens] to rows [n, KV heads, tokens] of the cache viewed as [rows, head_dim]."""
        slot = torch.from_numpy(slots).to(self._device).long()[:, None]
        head = torch.arange(self.heads.num_kv_heads, device=self._device)[:, None]
        return (slot // BLOCK_SIZE * self.heads.num_kv_heads + head) * BLOCK_SIZE + slot % BLOCK_SIZE

    def _bucket(self, seq_indices: Ints) -> _Bucket:
        batch = self._batch
        context_lens, seq_lens = batch.context_lens[seq_indices, None], batch.seq_lens[seq_indices, None]
        query_offsets = np.arange(batch.query_lens[seq_indices[0]])
        first_keys = np.maximum(context_lens - self._window + 1, 0)
        key_positions = first_keys + np.arange((seq_lens - first_keys).max())
        # Padding repeats a sequence's last token. Unwritten memory may hold a NaN, which survives a mask.
        slots = self._block_tables.slots(seq_indices[:, None], np.minimum(key_positions, seq_lens - 1))
        queries = (context_lens + query_offsets)[:, None, :, None].astype(np.int32)
        keys = key_positions[:, None, None].astype(np.int32)
        return _Bucket(
            query_rows=torch.from_numpy(batch.query_starts[seq_indices, None] + query_offsets).to(
                self._device
            ),
            cache_rows=self._cache_rows(slots).flatten(),
            mask=torch.from_numpy((keys <= queries) & (keys > queries - self._window)).to(self._device),
        )

    def store(self, cache: Tensor, *keys_and_values: Tensor) -> None:
        for half, new in zip(cache, keys_and_values, strict=True):
            if cache.dtype == FP8:  # torch cannot index FP8 on a CPU.
                half, new = half.view(torch.uint8), to_fp8(new).view(torch.uint8)
            half.view(-1, self.heads.head_dim).index_copy_(0, self._written_rows, new.flatten(0, 1))

    def forward(self, queries: Tensor, cache: Tensor, sinks: Tensor | None = None) -> Tensor:
        heads = self.heads
        out = queries.new_empty(len(queries), heads.num_heads, heads.v_head_dim)
        for query_rows, cache_rows, mask in self._buckets:
            kv_shape = (len(query_rows), heads.num_kv_heads, -1, heads.head_dim)
            halves = [
                half.view(-1, heads.head_dim).index_select(0, cache_rows).view(kv_shape) for half in cache
            ]
            if cache.dtype == FP8:
                halves = [from_fp8(half, queries.dtype) for half in halves]
            keys, values = halves[0], halves[-1][..., : heads.v_head_dim]
            q = queries[query_rows].transpose(1, 2)
            out_shape = (*q.shape[:-1], heads.v_head_dim)
            if query_rows.shape[1] == 1:
                # The query heads that share a KV head become rows of one head, so its keys are read once.
                q = q.reshape(kv_shape)
            out[query_rows] = self._attention(q, keys, values, mask, sinks).reshape(out_shape).transpose(1, 2)
        return out

    def _attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None
    ) -> Tensor:
        scale, softcap = self.heads.scale, self.heads.softcap
        if not softcap and sinks is None:
            return scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
        qk = queries.unflatten(1, (self.heads.num_kv_heads, -1)) @ keys[:, :, None].mT
        scores: Tensor = (qk.float() * (scale / softcap)).tanh() * softcap if softcap else qk.float() * scale
        scores = scores.masked_fill(~mask[:, None], -torch.inf)
        probs = scores.softmax(-1)
        if sinks is not None:
            # The keys' share of a softmax that has the sink too. In a decode, the query heads are rows.
            by_head = sinks.view(*scores.shape[1:3], -1, 1)
            probs *= (scores.logsumexp(-1, keepdim=True) - by_head).sigmoid()
        return probs.to(values.dtype) @ values[:, :, None]
