"""The decoder. It knows nothing of adapters: each row's own is applied inside `Step.project`."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from tqdm import tqdm

from lorakeet.kernels.backend import Addends, Linear, Step
from lorakeet.models.layout import Layout, Part
from lorakeet.models.rotary import rotary_table
from lorakeet.models.weights import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    mlp_norm: Tensor
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    layout: Layout
    embedding: Tensor
    rotary: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Tensor

    def forward(self, step: Step, cache: Tensor) -> Tensor:
        """Returns each row's last hidden state. `cache` has one entry for each layer."""
        eps, heads = self.layout.spec.norm_eps, self.layout.heads
        update = self._joined(step.embed(self.embedding, self.layout.vocab.start)[None])
        residual = self.embedding.new_zeros(update.shape[1:])
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = step.add_norm(update, residual, layer.attention_norm, eps)
            x = step.attend(step.project(x, layer.qkv), self.rotary, layer_cache, heads)
            x = step.add_norm(self._joined(step.project(x, layer.out)), residual, layer.mlp_norm, eps)
            x = step.activate(step.project(x, layer.gate_up))
            update = self._joined(step.project(x, layer.down))
        return step.add_norm(update, residual, self.final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        share = hidden @ self.head.T
        if self.layout.ranks == 1:
            return share
        shares = [torch.empty_like(share) for _ in range(self.layout.ranks)]
        distributed.all_gather(shares, share)
        return torch.cat(shares, dim=1)[:, : self.layout.spec.vocab].contiguous()

    def _joined(self, partial: Addends) -> Addends:
        """Sums over the ranks. LoRA's terms are among the addends, so it needs no collective of its own."""
        if self.layout.ranks == 1:
            return partial
        total = partial.sum(0, keepdim=True, dtype=partial.dtype).to(self.embedding.dtype)
        distributed.all_reduce(total)
        return total


def load_decoder(
    layout: Layout, weights: Weights, positions: int, dtype: torch.dtype, device: torch.device
) -> Decoder:
    spec = layout.spec

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def norm(name: str) -> Tensor:
        weights.read(f"{name}.weight", (spec.hidden,), (), gain := zeros(spec.hidden))
        return gain

    def table(name: str) -> Tensor:
        rows = zeros(layout.vocab_share, spec.hidden)
        held = layout.vocab.stop - layout.vocab.start
        weights.read(f"{name}.weight", (spec.vocab, spec.hidden), (layout.vocab,), rows[:held])
        return rows

    def linear(parts: tuple[Part, ...]) -> Linear:
        widths = tuple(part.outputs for part in parts)
        weight, bias = zeros(sum(widths), parts[0].inputs), zeros(sum(widths))
        for part, rows, shifts in zip(parts, weight.split(widths), bias.split(widths), strict=True):
            weights.read(f"{part.module}.weight", part.shape, (part.rows, part.columns), rows)
            # Of the ranks that split a module's inputs, one adds its bias.
            if part.bias and part.columns.start == 0:
                weights.read(f"{part.module}.bias", part.shape[:1], (part.rows,), shifts)
        return Linear(weight, bias if parts[0].bias else None, widths, layout.parts.index(parts[0]))

    def layer(index: int) -> Layer:
        return Layer(
            norm(f"model.layers.{index}.input_layernorm"),
            norm(f"model.layers.{index}.post_attention_layernorm"),
            *map(linear, layout.projections[4 * index : 4 * index + 4]),
        )

    embedding = table("model.embed_tokens")
    progress = tqdm(range(spec.layers), "Loading weights", unit="layer", disable=None, leave=False)
    return Decoder(
        layout,
        embedding,
        rotary_table(spec, positions, device),
        [layer(index) for index in progress],
        norm("model.norm"),
        embedding if spec.tied else table("lm_head"),
    )
