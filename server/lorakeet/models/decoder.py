"""The decoder: one tensor-parallel rank's shard of the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, distributed

from lorakeet.kernels.backend import ForwardOps, KVCache, Linear, Norm, Partials, StateCache
from lorakeet.kernels.kv_cache import CacheSpec, StateSpec
from lorakeet.kernels.quantized import format_of
from lorakeet.models.layers import Attention, DecoderLayer, GatedDeltaNet, PerLayerEmbedding
from lorakeet.models.layout import Layout

Cache = KVCache | StateCache


class OutputRows(NamedTuple):
    """The rows whose final hidden states are wanted, and the operations for a batch of just those."""

    indices: Tensor
    ops: ForwardOps


@dataclass(frozen=True)
class Decoder:
    layout: Layout
    embedding: Tensor
    per_layer_embedding: PerLayerEmbedding | None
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

    def allocate_caches(self, num_blocks: dict[CacheSpec, int], num_state_slots: int = 0) -> list[Cache]:
        """One for each layer, as it declares it. The order of `num_blocks` numbers the cache groups."""
        caches: dict[int, Cache] = {}
        declared = {
            index: layer.attention.cache_spec
            for index, layer in enumerate(self.layers)
            if not (isinstance(layer.attention, GatedDeltaNet) or layer.shares_cache)
        }
        for group, (spec, blocks) in enumerate(num_blocks.items()):
            indices = [index for index in declared if declared[index] == spec]
            tensors = self.embedding.new_empty(len(indices), *spec.shape(blocks), dtype=spec.dtype)
            caches |= {index: KVCache(tensor, group) for index, tensor in zip(indices, tensors, strict=True)}
        last_of_type: dict[str, Cache] = {}
        for index, layer in enumerate(self.layout.spec.layers):
            if isinstance(layer.attention, StateSpec):
                caches[index] = self._allocate_states(num_state_slots)
            elif index in declared:
                last_of_type[layer.attention.layer_type] = caches[index]
            else:
                caches[index] = last_of_type[layer.attention.layer_type]
        return [caches[index] for index in range(len(self.layers))]

    def _allocate_states(self, num_slots: int) -> StateCache:
        spec, new_empty = self.layout.state_specs[0], self.embedding.new_empty
        return StateCache(
            new_empty(spec.conv_shape(num_slots)),
            new_empty(spec.recurrent_shape(num_slots), dtype=torch.float32),
        )

    def truncated_for_warmup(self) -> Self:
        """The fewest first layers that launch every kernel that the whole model launches.

        A layer's first kernel sums the previous layer's output, so every pair of adjacent kinds must occur.
        The formats of a layer's weights count towards its kind.
        """
        formats: list[list[object]] = [[] for _ in range(self.layout.spec.num_layers + 1)]
        for (index, _), stack in self.layout.stacks.items():
            formats[index].append(format_of(self.linears[stack.entry].weight))
        pairs = list(pairwise((layer.kind, own) for layer, own in zip(self.layers, formats, strict=False)))
        return replace(self, layers=self.layers[: max(map(pairs.index, pairs), default=0) + 2])

    def without_collectives(self) -> Self:
        """For timing one rank's shard as if it were the whole model. Allocate its caches first."""
        layers = [
            replace(layer, attention=replace(layer.attention, qk_norm_ranks=1))
            if isinstance(layer.attention, Attention) and layer.attention.qk_norm_ranks
            else layer
            for layer in self.layers
        ]
        embedding = self.per_layer_embedding and replace(self.per_layer_embedding, is_sharded=False)
        return replace(
            self,
            layout=replace(self.layout, tp_rank=0, tp_size=1),
            layers=layers,
            per_layer_embedding=embedding,
        )

    @cached_property
    def _last_cache_writer(self) -> DecoderLayer:
        return next(layer for layer in reversed(self.layers) if not layer.shares_cache)

    def forward(
        self, ops: ForwardOps, residual: Tensor, caches: Sequence[Cache], outputs: OutputRows | None = None
    ) -> Tensor:
        """From each row's embedding, which is overwritten, to its final hidden state.

        With `outputs`, only those rows go on once the last cache has been written: nothing reads the others.
        """
        updates: list[Partials] = []
        update_norm = scale = None
        inputs = self.per_layer_embedding(ops, residual) if self.per_layer_embedding else None
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=False)):
            x = ops.add_norm(
                updates, residual, layer.attention_norm, update_norm, scale, layer.attention_input
            )
            updates = [layer.attention(ops, x, cache)]  # type: ignore[arg-type]  # Each has its own kind.
            if outputs and layer is self._last_cache_writer:
                rows, ops = outputs
                x, residual, updates = x[rows], residual[rows], [updates[0][:, rows]]
                inputs = None if inputs is None else inputs[rows]
            if not layer.is_parallel:
                x = ops.add_norm(
                    self._all_reduce(updates),
                    residual,
                    layer.mlp_norm,
                    layer.post_attention_norm,
                    feeds=layer.mlp_input,
                )
                updates = []
            updates = self._all_reduce(updates + layer.mlp(ops, x))
            update_norm, scale = layer.post_mlp_norm, layer.scale
            if experts := layer.side_experts:
                (routed,) = self._all_reduce(experts(ops, residual))
                updates = [ops.sum_normed((updates[0], routed), experts.output_norms)]
            if layer.per_layer_input and inputs is not None:
                x = ops.add_norm(updates, residual, None, update_norm)
                updates = layer.per_layer_input(ops, x, inputs[:, index])
                update_norm = layer.per_layer_input.output_norm
        return ops.add_norm(updates, residual, self.final_norm, update_norm, scale)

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
