"""Builds one rank's decoder from a model's weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from lorakeet.kernels.backend import Linear, Norm
from lorakeet.models.decoder import Decoder
from lorakeet.models.layers import Attention, Experts, LatentAttention, Layer, Mlp
from lorakeet.models.layout import EMBEDDING, HEAD, Layout, NormEntry, Stack
from lorakeet.models.weights import Weights

_LATENT_EPS = 1e-6
"""transformers gives this one norm its class's default, not the config's."""


@dataclass(frozen=True)
class _Reader:
    layout: Layout
    weights: Weights
    dtype: torch.dtype
    device: torch.device

    def vector(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        self.weights.read(name, (size,), (), values := torch.empty(size, dtype=dtype, device=self.device))
        return values

    def norm(self, part: NormEntry) -> Norm:
        family = self.layout.spec.family
        gain = self.vector(f"{part.module}.weight", part.size, torch.float32) + family.norm_offset
        bias = self.vector(f"{part.module}.bias", part.size, torch.float32) if family.layer_norm else None
        return Norm(gain, bias, self.layout.spec.norm_eps, part.entry)

    def table(self, name: str) -> Tensor:
        layout, spec = self.layout, self.layout.spec
        rows = torch.zeros(layout.vocab_shard_size, spec.hidden_size, dtype=self.dtype, device=self.device)
        self.weights.read(
            f"{name}.weight", (spec.vocab_size, spec.hidden_size), (layout.vocab,), rows[: len(layout.vocab)]
        )
        return rows

    def linear(self, stack: Stack) -> Linear:
        parts, heights = stack.parts, [len(part.rows) for part in stack.parts]
        weight = torch.empty(sum(heights), len(parts[0].columns), dtype=self.dtype, device=self.device)
        bias = weight.new_zeros(len(weight))
        for part, rows, shifts in zip(parts, weight.split(heights), bias.split(heights), strict=True):
            self.weights.read(f"{part.module}.weight", part.shape, (part.rows, part.columns), rows)
            # Of the ranks that split a module's inputs, one adds its bias.
            if part.bias and part.columns.start == 0:
                self.weights.read(f"{part.module}.bias", part.shape[:1], (part.rows,), shifts)
        if not stack.groups:
            return Linear(
                weight, bias if any(part.bias for part in parts) else None, tuple(heights), stack.entry
            )
        weight = weight.unflatten(0, (stack.groups, -1))
        if stack.transposed:
            return Linear(weight.mT.contiguous(), None, (weight.shape[2],), stack.entry)
        return Linear(weight, None, tuple(heights[: len(parts) // stack.groups]), stack.entry)


def windows(layout: Layout, positions: int) -> list[int]:
    """For each layer. One that holds the longest sequence is none."""
    return [window if window < positions else 0 for window in layout.spec.windows]


def load_decoder(
    layout: Layout, weights: Weights, positions: int, dtype: torch.dtype, device: torch.device
) -> Decoder:
    spec, read = layout.spec, _Reader(layout, weights, dtype, device)
    progress = tqdm(layout.stacks.items(), "Loading weights", disable=None, leave=False)
    linears = {key: read.linear(stack) for key, stack in progress}
    norms = {key: read.norm(part) for key, part in layout.norms.items()}
    tables = {rotary: rotary.table(positions, device) for rotary in set(spec.rotaries)}

    def attention(layer: int, window: int) -> Attention | LatentAttention:
        common = linears[layer, "qkv"], linears[layer, "out"], tables[spec.rotaries[layer]]
        if spec.latent:
            norm = replace(norms[layer, "latent_norm"], eps=_LATENT_EPS)
            return LatentAttention(*common, norm, linears[layer, "keys"], linears[layer, "values"])
        head_norms = (norms[layer, "q_norm"], norms[layer, "k_norm"]) if (layer, "q_norm") in norms else None
        return Attention(*common, window, head_norms)

    def mlp(layer: int, prefix: str = "") -> Mlp:
        return Mlp(linears[layer, f"{prefix}up"], linears[layer, f"{prefix}down"], spec.activation)

    def mlp_or_experts(layer: int) -> Mlp | Experts:
        if not (spec.experts and layer in spec.experts.layers):
            return mlp(layer)
        shared = mlp(layer) if spec.experts.shared_width else None
        return Experts(linears[layer, "router"], spec.experts.routing, mlp(layer, "experts_"), shared)

    layers = [
        Layer(
            *(
                norms[layer, "attention_norm"],
                attention(layer, window),
                norms.get((layer, "after_attention")),
            ),
            *(norms.get((layer, "mlp_norm")), mlp_or_experts(layer), norms.get((layer, "after_mlp"))),
        )
        for layer, window in enumerate(windows(layout, positions))
    ]
    embedding = read.table(EMBEDDING)
    return Decoder(
        layout=layout,
        embedding=embedding,
        layers=layers,
        final_norm=norms[spec.num_layers, "final_norm"],
        head=embedding if spec.tie_word_embeddings else read.table(HEAD),
        head_bias=read.vector(f"{HEAD}.bias", spec.vocab_size, dtype) if "head" in spec.biased else None,
        linears={linear.module: linear for linear in linears.values()},
    )
