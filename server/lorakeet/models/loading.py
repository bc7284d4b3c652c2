"""Builds one rank's decoder from a model's weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lorakeet.kernels.backend import Linear, Norm
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.models.decoder import Decoder
from lorakeet.models.layers import Attention, DecoderLayer, LatentAttention, Mlp, Moe
from lorakeet.models.layout import EMBEDDING, HEAD, Layout, NormEntry, Stack
from lorakeet.models.weights import Weights

_LATENT_EPS = 1e-6
"""transformers gives this one norm its class's default, not the config's."""


@dataclass(frozen=True)
class _Loader:
    layout: Layout
    weights: Weights
    dtype: torch.dtype
    device: torch.device

    def vector(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        self.weights.read(name, (size,), (), values := torch.empty(size, dtype=dtype, device=self.device))
        return values

    def norm(self, entry: NormEntry) -> Norm:
        family = self.layout.spec.family
        weight = self.vector(f"{entry.module}.weight", entry.size, torch.float32) + family.norm_offset
        bias = self.vector(f"{entry.module}.bias", entry.size, torch.float32) if family.layer_norm else None
        return Norm(weight, bias, self.layout.spec.norm_eps, entry.entry)

    def vocab_table(self, name: str) -> Tensor:
        layout, spec = self.layout, self.layout.spec
        rows = torch.zeros(layout.vocab_shard_size, spec.hidden_size, dtype=self.dtype, device=self.device)
        self.weights.read(
            f"{name}.weight", (spec.vocab_size, spec.hidden_size), (layout.vocab,), rows[: len(layout.vocab)]
        )
        return rows

    def linear(self, stack: Stack) -> Linear:
        parts, sizes = stack.parts, [len(part.rows) for part in stack.parts]
        weight = torch.empty(sum(sizes), len(parts[0].columns), dtype=self.dtype, device=self.device)
        bias = weight.new_zeros(len(weight))
        for part, rows, bias_rows in zip(parts, weight.split(sizes), bias.split(sizes), strict=True):
            self.weights.read(f"{part.module}.weight", part.shape, (part.rows, part.columns), rows)
            # A row-parallel module's bias is added on the first rank alone.
            if part.bias and part.columns.start == 0:
                self.weights.read(f"{part.module}.bias", part.shape[:1], (part.rows,), bias_rows)
        if not stack.groups:
            return Linear(
                weight, bias if any(part.bias for part in parts) else None, tuple(sizes), stack.entry
            )
        weight = weight.unflatten(0, (stack.groups, -1))
        if stack.transposed:
            return Linear(weight.mT.contiguous(), None, (weight.shape[2],), stack.entry)
        return Linear(weight, None, tuple(sizes[: len(parts) // stack.groups]), stack.entry)


def load_decoder(
    layout: Layout, weights: Weights, max_model_len: int, dtype: torch.dtype, device: torch.device
) -> Decoder:
    spec, loader = layout.spec, _Loader(layout, weights, dtype, device)
    progress = tqdm(layout.stacks.items(), "Loading weights", disable=None, leave=False)
    linears = {key: loader.linear(stack) for key, stack in progress}
    norms = {key: loader.norm(entry) for key, entry in layout.norms.items()}
    cos_sin = {rotary: rotary.cos_sin_table(max_model_len, device) for rotary in set(spec.rotaries)}

    def attention(layer: int, cache_spec: CacheSpec) -> Attention | LatentAttention:
        common: dict[str, Any] = {
            "cache_spec": cache_spec,
            "qkv_proj": linears[layer, "qkv"],
            "o_proj": linears[layer, "out"],
            "cos_sin": cos_sin[spec.rotaries[layer]],
        }
        if spec.latent:
            return LatentAttention(
                **common,
                latent_norm=replace(norms[layer, "latent_norm"], eps=_LATENT_EPS),
                k_up_proj=linears[layer, "keys"],
                v_up_proj=linears[layer, "values"],
            )
        qk_norms = (norms[layer, "q_norm"], norms[layer, "k_norm"]) if (layer, "q_norm") in norms else None
        return Attention(**common, qk_norms=qk_norms)

    def mlp(layer: int, prefix: str = "") -> Mlp:
        return Mlp(linears[layer, f"{prefix}up"], linears[layer, f"{prefix}down"], spec.activation)

    def mlp_or_moe(layer: int) -> Mlp | Moe:
        if not (spec.experts and layer in spec.experts.layers):
            return mlp(layer)
        shared = mlp(layer) if spec.experts.shared_width else None
        return Moe(linears[layer, "router"], spec.experts.routing, mlp(layer, "experts_"), shared)

    layers = [
        DecoderLayer(
            attention_norm=norms[layer, "attention_norm"],
            attention=attention(layer, cache_spec),
            post_attention_norm=norms.get((layer, "after_attention")),
            mlp_norm=norms.get((layer, "mlp_norm")),
            mlp=mlp_or_moe(layer),
            post_mlp_norm=norms.get((layer, "after_mlp")),
        )
        for layer, cache_spec in enumerate(layout.cache_specs(dtype, max_model_len))
    ]
    embedding = loader.vocab_table(EMBEDDING)
    return Decoder(
        layout=layout,
        embedding=embedding,
        layers=layers,
        final_norm=norms[spec.num_layers, "final_norm"],
        lm_head=embedding if spec.tie_word_embeddings else loader.vocab_table(HEAD),
        lm_head_bias=loader.vector(f"{HEAD}.bias", spec.vocab_size, dtype) if "head" in spec.biased else None,
        linears={linear.module: linear for linear in linears.values()},
    )
