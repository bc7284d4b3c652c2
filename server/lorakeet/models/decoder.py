"""The decoder: one rank's share of the model."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, distributed

from lorakeet.kernels.backend import ForwardOps, Linear, Norm, Partials
from lorakeet.models.layers import Layer
from lorakeet.models.layout import Layout


@dataclass(frozen=True)
class Decoder:
    layout: Layout
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Tensor
    head_bias: Tensor | None
    """Whole, on every rank."""
    linears: dict[int, Linear]
    """By their stacks' entries."""

    @property
    def embedding_scale(self) -> float:
        """Rounded as transformers rounds it."""
        spec = self.layout.spec
        return (
            torch.tensor(spec.hidden_size**0.5, dtype=self.embedding.dtype).item()
            if spec.family.scaled_embedding
            else 1
        )

    def shortened(self) -> Self:
        """The fewest first layers that launch every kernel that all of them do."""
        kinds = [(type(layer.mlp), getattr(layer.attention, "window", 0)) for layer in self.layers]
        pairs = list(pairwise(kinds))
        return replace(self, layers=self.layers[: max(map(pairs.index, pairs), default=0) + 2])

    def forward(self, ops: ForwardOps, residual: Tensor, cache: Tensor) -> Tensor:
        """From each row's embedding, which is overwritten, to its last hidden state."""
        updates: list[Partials] = []
        update_norm = None
        for layer, layer_cache in zip(self.layers, cache, strict=False):
            x = ops.add_norm(updates, residual, layer.attention_norm, update_norm)
            updates = [layer.attention(ops, x, layer_cache)]
            if layer.mlp_norm:
                x = ops.add_norm(self._joined(updates), residual, layer.mlp_norm, layer.after_attention)
                updates = []
            updates, update_norm = self._joined(updates + layer.mlp(ops, x)), layer.after_mlp
        return ops.add_norm(updates, residual, self.final_norm, update_norm)

    def gathered(self, share: Tensor) -> Tensor:
        """Logits, from each rank's share of the vocabulary."""
        if self.layout.tp_size == 1:
            return share
        shares = [torch.empty_like(share) for _ in range(self.layout.tp_size)]
        distributed.all_gather(shares, share)
        return torch.cat(shares, dim=1)[:, : self.layout.spec.vocab_size].contiguous()

    def _joined(self, updates: list[Partials]) -> list[Partials]:
        """Sums over the ranks. LoRA's terms are among the addends, so it needs no collective of its own."""
        if self.layout.tp_size == 1:
            return updates
        total = (
            updates[0] if len(updates) == len(updates[0]) == 1 else torch.cat(updates).sum(0, keepdim=True)
        )
        distributed.all_reduce(total)
        return [total]
