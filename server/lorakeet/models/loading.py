"""Builds one rank's decoder from a model's weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lorakeet.kernels.backend import AttentionOptions, DeltaWeights, Linear, Norm
from lorakeet.kernels.kv_cache import StateSpec
from lorakeet.kernels.quantized import Weight, dequantize
from lorakeet.models.decoder import Decoder
from lorakeet.models.layer_spec import AttentionSpec, ExpertsSpec
from lorakeet.models.layers import (
    Attention,
    DecoderLayer,
    GatedDeltaNet,
    LatentAttention,
    Mlp,
    Moe,
    PerLayerEmbedding,
    PerLayerInput,
    SideExperts,
)
from lorakeet.models.layout import EMBEDDING, HEAD, Layout
from lorakeet.models.quantization.formats import StoredMatrix
from lorakeet.models.quantization.repack import Piece, cut_shard, merge, quantize_shard
from lorakeet.models.shards import NormEntry, Shard, Stack
from lorakeet.models.weights import Weights

_LATENT_EPS = 1e-6
"""transformers gives this one norm its class's default, not the config's."""


@dataclass(frozen=True)
class _Reader:
    """Reads this rank's shards onto its device."""

    layout: Layout
    weights: Weights
    dtype: torch.dtype
    device: torch.device

    def vector(
        self, name: str, size: int, shard: range | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        shard = range(size) if shard is None else shard
        values = torch.empty(len(shard), dtype=dtype, device=self.device)
        self.weights.read(name, (size,), (shard,), values)
        return values

    def scalar(self, name: str) -> float:
        self.weights.read(name, (1,), (), value := torch.empty(1))
        return value.item()

    def norm(self, role: str, entry: NormEntry) -> Norm:
        spec, (module, size, shard, offset, index) = self.layout.spec, entry
        if role == "router_norm":  # It has no weight, but the router then multiplies by these two.
            return Norm(self.vector(module, size) * size**-0.5, None, spec.norm_eps, index)
        bias = self.vector(f"{module}.bias", size) if spec.family.layer_norm else None
        return Norm(self.vector(f"{module}.weight", size, shard) + offset, bias, spec.norm_eps, index)

    def vocab_table(self, name: str, width: int) -> Tensor:
        layout = self.layout
        rows = torch.zeros(layout.vocab_shard_size, width, dtype=self.dtype, device=self.device)
        shape = layout.spec.vocab_size, width
        self.weights.read(f"{name}.weight", shape, (layout.vocab,), rows[: len(layout.vocab)])
        return rows

    def linear(self, stack: Stack) -> Linear:
        parts, sizes = stack.parts, [len(part.rows) for part in stack.parts]
        weight, bias = self._weight(stack), None
        if stack.transposed:
            transposed = dequantize(weight, self.dtype).mT.contiguous()
            return Linear(transposed, None, (transposed.shape[1],), stack.entry)
        if any(part.bias for part in parts):
            bias = torch.zeros(sum(sizes), dtype=self.dtype, device=self.device)
            for part, bias_rows in zip(parts, bias.split(sizes), strict=True):
                if part.bias:
                    self.weights.read(f"{part.module}.bias", part.shape[:1], (part.rows,), bias_rows)
            if parts[0].columns.start:  # A row-parallel module's bias is added on the first rank alone.
                bias.zero_()
            bias = bias.view(weight.shape[:-1])
        return Linear(weight, bias, tuple(sizes[: len(parts) // (stack.groups or 1)]), stack.entry)

    def _weight(self, stack: Stack) -> Weight:
        quantization, parts = self.layout.spec.quantization, stack.parts
        if quantization and quantization.method == "on load":
            if stack.quantizable:
                shards = [quantize_shard(part, partial(self._whole_rows, part)) for part in parts]
                return merge(stack, shards, 1, self.dtype)
        elif quantization:
            stored = [self.weights.quantized(part.module, part.shape, quantization) for part in parts]
            if any(stored):
                return self._repacked(stack, stored)
        weight = self._unquantized(parts)
        return weight.unflatten(0, (stack.groups, -1)) if stack.groups else weight

    def _repacked(self, stack: Stack, stored: list[StoredMatrix | None]) -> Weight:
        shards: list[Piece] = []
        rows_per_scale = 0
        for part, matrix in zip(stack.parts, stored, strict=True):
            if matrix:
                shards.append(cut_shard(matrix, part, bool(stack.groups), self.dtype, self.device))
                rows_per_scale = math.gcd(rows_per_scale, matrix.scheme.shard_rows_per_scale(part))
            else:
                shards.append(self._unquantized([part]))
        return merge(stack, shards, rows_per_scale, self.dtype)

    def _unquantized(self, parts: Sequence[Shard]) -> Tensor:
        sizes = [len(part.rows) for part in parts]
        weight = torch.empty(sum(sizes), len(parts[0].columns), dtype=self.dtype, device=self.device)
        for part, rows in zip(parts, weight.split(sizes), strict=True):
            self.weights.read(f"{part.module}.weight", part.shape, (part.rows, part.columns), rows)
        return weight

    def _whole_rows(self, part: Shard, rows: range) -> Tensor:
        return self._unquantized([replace(part, rows=rows, columns=range(part.shape[1]))])


class _Builder:
    def __init__(self, reader: _Reader, max_model_len: int) -> None:
        self._reader, self._layout, self._spec = reader, reader.layout, reader.layout.spec
        self._max_model_len = max_model_len
        progress = tqdm(self._layout.stacks.items(), "Loading weights", disable=None, leave=False)
        self._linears = {key: reader.linear(stack) for key, stack in progress}
        self._norms = {key: reader.norm(key[1], entry) for key, entry in self._layout.norms.items()}
        rotaries = self._spec.rotaries
        self._cos_sin = {one: one.cos_sin_table(max_model_len, reader.device) for one in rotaries}
        self._query_scales = {one: one.query_scales(max_model_len, reader.device) for one in rotaries}

    def decoder(self) -> Decoder:
        spec, reader = self._spec, self._reader
        embedding, head_bias = reader.vocab_table(EMBEDDING, spec.hidden_size), None
        if "head" in spec.biased:
            head_bias = reader.vector(f"{HEAD}.bias", spec.vocab_size, dtype=reader.dtype)
        return Decoder(
            layout=self._layout,
            embedding=embedding,
            per_layer_embedding=self._per_layer_embedding() if spec.per_layer_input_size else None,
            layers=[self._layer(index) for index in range(spec.num_layers)],
            final_norm=self._norms[spec.num_layers, "final_norm"],
            lm_head=embedding if spec.tie_word_embeddings else reader.vocab_table(HEAD, spec.hidden_size),
            lm_head_bias=head_bias,
            linears={linear.module: linear for linear in self._linears.values()},
        )

    def _name(self, layer: int, role: str) -> str:
        return self._layout.sharder(layer).prefix + self._spec.modules[role]

    def _layer(self, index: int) -> DecoderLayer:
        spec, norms, layer = self._spec, self._norms, self._spec.layers[index]
        mlp: Mlp | Moe
        side_experts = per_layer_input = scale = None
        if layer.experts and "experts_norm" not in spec.modules:
            shared = self._mlp(index) if layer.mlp_width else None
            mlp = Moe(
                self._linears[index, "router"], layer.experts.routing, self._mlp(index, "experts_"), shared
            )
        else:
            mlp = self._mlp(index)
            side_experts = self._side_experts(index, layer.experts) if layer.experts else None
        if spec.per_layer_input_size:
            per_layer_input = PerLayerInput(
                gate_proj=self._linears[index, "per_layer_gate"],
                out_proj=self._linears[index, "per_layer_out"],
                activation=spec.activation._replace(gated=False),
                output_norm=norms[index, "after_per_layer"],
            )
        if "layer_scalar" in spec.modules:
            scale = self._reader.scalar(self._name(index, "layer_scalar"))
        return DecoderLayer(
            attention_norm=norms.get((index, "attention_norm")),
            attention=self._gated_delta(index, layer.attention)
            if isinstance(layer.attention, StateSpec)
            else self._attention(index, layer.attention),
            post_attention_norm=norms.get((index, "after_attention")),
            is_parallel=spec.family.parallel_mlp,
            mlp_norm=norms.get((index, "mlp_norm")),
            mlp=mlp,
            side_experts=side_experts,
            post_mlp_norm=norms.get((index, "after_mlp")),
            per_layer_input=per_layer_input,
            scale=scale,
        )

    def _attention(self, index: int, attention: AttentionSpec) -> Attention | LatentAttention:
        family, linears, norms = self._spec.family, self._linears, self._norms
        common: dict[str, Any] = {
            "cache_spec": self._layout.cache_spec(attention, self._reader.dtype, self._max_model_len),
            "qkv_proj": linears[index, "qkv"],
            "o_proj": linears[index, "out"],
            "cos_sin": self._cos_sin[attention.rotary],
        }
        if attention.latent:
            return LatentAttention(
                **common,
                latent_norm=replace(norms[index, "latent_norm"], eps=_LATENT_EPS),
                k_up_proj=linears[index, "keys"],
                v_up_proj=linears[index, "values"],
            )
        q_norm, sinks = norms.get((index, "q_norm")), None
        if "sinks" in self._spec.modules:
            heads = self._layout.sharder(index).shard(attention.num_heads)
            sinks = self._reader.vector(self._name(index, "sinks"), *heads)
        return Attention(
            **common,
            qk_norms=(q_norm, norms.get((index, "k_norm"), q_norm)) if q_norm else None,
            qk_norm_ranks=self._layout.tp_size if family.qk_norm_spans_heads else 0,
            options=AttentionOptions(
                gated=family.gated_attention,
                kv=attention.kv,
                norm_values=family.norm_values,
                sinks=sinks,
                query_scales=self._query_scales[attention.rotary],
            ),
        )

    def _gated_delta(self, index: int, state: StateSpec) -> GatedDeltaNet:
        reader, block = self._reader, self._name(index, "delta")
        heads = self._layout.sharder(index).shard(state.num_value_heads)
        # The convolution's channels are the outputs of in_proj_qkv, and are sharded as they are.
        channels = [part.rows for part in self._layout.stacks[index, "qkv"].parts[:3]]
        conv = torch.empty(sum(map(len, channels)), 1, state.conv_width, device=reader.device)
        for rows, into in zip(channels, conv.split(list(map(len, channels))), strict=True):
            reader.weights.read(
                f"{block}.conv1d.weight", (state.conv_channels, *conv.shape[1:]), (rows,), into
            )
        weights = DeltaWeights(
            conv=conv[:, 0].T.contiguous(),
            decay_rate=reader.vector(f"{block}.A_log", *heads).exp(),
            dt_bias=reader.vector(f"{block}.dt_bias", *heads),
            norm=self._norms[index, "delta_norm"],
        )
        return GatedDeltaNet(self._linears[index, "qkv"], weights, self._linears[index, "out"])

    def _mlp(self, index: int, prefix: str = "") -> Mlp:
        linears = self._linears
        return Mlp(linears[index, f"{prefix}up"], linears[index, f"{prefix}down"], self._spec.activation)

    def _side_experts(self, index: int, experts: ExpertsSpec) -> SideExperts:
        norms = self._norms
        return SideExperts(
            router_norm=norms[index, "router_norm"],
            router=self._linears[index, "router"],
            routing=experts.routing,
            expert_scales=self._reader.vector(self._name(index, "expert_scales"), experts.num_experts),
            input_norm=norms[index, "experts_norm"],
            experts=self._mlp(index, "experts_"),
            output_norms=(norms[index, "after_shared_experts"], norms[index, "after_experts"]),
        )

    def _per_layer_embedding(self) -> PerLayerEmbedding:
        spec, after_last = self._spec, self._spec.num_layers
        size, norm = spec.per_layer_input_size, self._norms[after_last, "per_layer_norm"]
        return PerLayerEmbedding(
            table=self._reader.vocab_table(self._name(after_last, "per_layer_table"), spec.num_layers * size),
            first_token=self._layout.vocab.start,
            is_sharded=self._layout.tp_size > 1,
            scale=torch.tensor(size**0.5, dtype=self._reader.dtype).item(),
            in_proj=self._linears[after_last, "per_layer_in"],
            # transformers divides the projection by sqrt(hidden_size), which only the norm's eps can tell.
            norm=replace(norm, eps=norm.eps * spec.hidden_size),
        )


def load_decoder(
    layout: Layout, weights: Weights, max_model_len: int, dtype: torch.dtype, device: torch.device
) -> Decoder:
    decoder = _Builder(_Reader(layout, weights, dtype, device), max_model_len).decoder()
    weights.check_all_read()
    return decoder
