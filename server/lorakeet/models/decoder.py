"""The decoder: one tensor-parallel rank's shard of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, distributed

from lorakeet.kernels.backend import ForwardOps, KVCache, Linear, Norm, Partials
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.models.layers import DecoderLayer
from lorakeet.models.layout import Layout


class OutputRows(NamedTuple):
    """The rows whose final hidden states are wanted, and the operations for a batch of just those."""

    indices: Tensor
    ops: ForwardOps


@dataclass(frozen=True)
class Decoder:
    layout: Layout
    embedding: Tensor
    layers: list[DecoderLayer]
    final_norm: Norm
    lm_head: Tensor
    lm_head_bias: Tensor | None
    """Whole, on every rank."""
    linears: dict[int, Linear]
    """By their first module's index in an adapter's table."""

    @property
    def embedding_scale(self) -> float:
        """Rounded to the model's dtype, as transformers rounds it."""
        spec = self.layout.spec
        if not spec.family.scaled_embedding:
            return spec.embedding_multiplier
        return torch.tensor(spec.hidden_size**0.5, dtype=self.embedding.dtype).item()

    def allocate_caches(self, num_blocks: dict[CacheSpec, int]) -> list[KVCache]:
        """One for each layer, as it declares it. The order of `num_blocks` numbers the cache groups."""
        specs = [layer.attention.cache_spec for layer in self.layers]
        caches: dict[int, KVCache] = {}
        for group, (spec, blocks) in enumerate(num_blocks.items()):
            indices = [index for index, declared in enumerate(specs) if declared == spec]
            tensors = self.embedding.new_empty(len(indices), *spec.shape(blocks), dtype=spec.dtype)
            caches |= {index: KVCache(tensor, group) for index, tensor in zip(indices, tensors, strict=True)}
        return [caches[index] for index in range(len(specs))]

    def truncated_for_warmup(self) -> Self:
        """The fewest first layers that launch every kernel that the whole model launches.

        A layer's first kernel sums the previous layer's output, so every pair of adjacent kinds must occur.
        """
        pairs = list(pairwise((type(layer.mlp), layer.attention.cache_spec) for layer in self.layers))
        return replace(self, layers=self.layers[: max(map(pairs.index, pairs), default=0) + 2])

    def forward(
        self, ops: ForwardOps, residual: Tensor, caches: Sequence[KVCache], outputs: OutputRows | None = None
    ) -> Tensor:
        """From each row's embedding, which is overwritten, to its final hidden state.

        With `outputs`, the last layer's MLP runs for those rows alone: no later layer reads the others.
        """
        updates: list[Partials] = []
        update_norm = None
        for layer, cache in zip(self.layers, caches, strict=False):
            x = ops.add_norm(updates, residual, layer.attention_norm, update_norm)
            updates = [layer.attention(ops, x, cache)]
            if outputs and layer is self.layers[-1]:
                rows, ops = outputs
                x, residual, updates = x[rows], residual[rows], [updates[0][:, rows]]
            if layer.mlp_norm:
                x = ops.add_norm(
                    self._all_reduce(updates), residual, layer.mlp_norm, layer.post_attention_norm
                )
                updates = []
            updates, update_norm = self._all_reduce(updates + layer.mlp(ops, x)), layer.post_mlp_norm
        return ops.add_norm(updates, residual, self.final_norm, update_norm)

    def gather_logits(self, shard: Tensor) -> Tensor:
        if self.layout.tp_size == 1:
            return shard
        shards = [torch.empty_like(shard) for _ in range(self.layout.tp_size)]
        distributed.all_gather(shards, shard)
        return torch.cat(shards, dim=1)[:, : self.layout.spec.vocab_size].contiguous()

    def _all_reduce(self, updates: list[Partials]) -> list[Partials]:
        """LoRA's output is among the partials, so it needs no collective of its own."""
        if self.layout.tp_size == 1:
            return updates
        total = (
            updates[0] if len(updates) == len(updates[0]) == 1 else torch.cat(updates).sum(0, keepdim=True)
        )
        distributed.all_reduce(total)
        return [total]
