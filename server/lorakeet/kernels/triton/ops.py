"""A forward pass in Triton kernels: chooses the kernels for each operation."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import (
    PLAIN_ATTENTION,
    Activation,
    AttentionOptions,
    DeltaWeights,
    GraphKey,
    Groups,
    KVCache,
    Linear,
    Norm,
    Partials,
    Routing,
    StateCache,
)
from lorakeet.kernels.triton import elementwise, grouped, lora, lora_high_rank, matmul
from lorakeet.kernels.triton.adapter_table import RowAdapters
from lorakeet.kernels.triton.attention import PagedAttention
from lorakeet.kernels.triton.delta.launch import GatedDelta
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.grouped_gemv import gemv
from lorakeet.kernels.triton.lora_activation import expand_activate_shrink
from lorakeet.kernels.triton.lora_plan import HIGH_RANK, MAX_LOW_RANK, MAX_MODULES, PREFILL, LoraWork
from lorakeet.kernels.triton.norms import per_layer_inputs, qk_mean_squares, sum_normed
from lorakeet.kernels.triton.rope import rope_and_cache
from lorakeet.kernels.triton.rope_latent import store_latent
from lorakeet.kernels.triton.routing import make_groups, route, sigmoid_gate


def _cublas_matmul(x: Tensor, linear: Linear, out: Tensor | None = None) -> Tensor:
    if linear.bias is None:
        return torch.mm(x, linear.weight.T, out=out)
    return torch.addmm(linear.bias, x, linear.weight.T, out=out)


@dataclass(frozen=True, kw_only=True)
class TritonOps:
    gpu: Gpu
    attention_groups: Sequence[PagedAttention]
    delta: GatedDelta | None
    sampled_tokens: Tensor
    tables: dict[str, Tensor]
    """The batch's metadata, on the device."""
    lora: LoraWork | None
    row_adapters: RowAdapters
    graph: GraphKey | None
    lora_stream: torch.Stream
    _head_groups: dict[int, Groups] = field(default_factory=dict, init=False)

    def embed(self, table: Tensor, first_token: int, out: Tensor) -> None:
        elementwise.embed(
            self.gpu,
            token_ids=self.tables["token_ids"],
            sampled_tokens=self.sampled_tokens,
            table=table,
            first_token=first_token,
            out=out,
        )

    def linear(self, x: Tensor, linear: Linear) -> Partials:
        gpu, graph, work = self.gpu, self.graph, self.lora
        if len(linear.output_sizes) > MAX_MODULES:
            raise ModelError(
                f"{len(linear.output_sizes)} linear modules are merged into one matrix, "
                f"and the Triton back end's LoRA kernels take at most {MAX_MODULES}"
            )
        if graph and (config := gpu.configs.get(matmul.config_name(gpu, graph, linear))):
            out = matmul.matmul(gpu, config, graph, x, linear, work)
        elif not work:
            out = _cublas_matmul(x, linear)[None]
        elif graph:
            out = self._linear_on_two_streams(x, linear, work)
        else:
            # Outside a graph, a second stream would cost the host more than it saves the GPU.
            kernels = lora_high_rank if work.tiling == HIGH_RANK else lora
            kernels.shrink(gpu, work, x, linear)
            out = _cublas_matmul(x, linear)[None]
            kernels.expand(gpu, work, out, linear)
        return self.rescale(out, linear)

    def _linear_on_two_streams(self, x: Tensor, linear: Linear, work: LoraWork) -> Partials:
        partials = x.new_empty(2, len(x), len(linear.weight))
        streams = torch.get_device_module("cuda" if x.is_cuda else "cpu")
        self.lora_stream.wait_stream(main_stream := streams.current_stream())
        with streams.stream(self.lora_stream):
            lora.shrink(self.gpu, work, x, linear)
            lora.expand(self.gpu, work, partials[1], linear, accumulate=False)
        _cublas_matmul(x, linear, partials[0])
        main_stream.wait_stream(self.lora_stream)
        return partials

    def mlp(self, x: Tensor, gate_up_proj: Linear, down_proj: Linear, activation: Activation) -> Partials:
        work = self.lora
        is_plain = activation.gated and activation.function != "clamped_silu"
        can_fuse = is_plain and not self.graph and self.row_adapters.addresses is None
        if not (can_fuse and work and work.tiling == PREFILL and work.max_rank <= MAX_LOW_RANK):
            return self.linear(self.activate(self.linear(x, gate_up_proj), activation), down_proj)
        lora.shrink(self.gpu, work, x, gate_up_proj)
        hidden, shrunk = expand_activate_shrink(
            self.gpu,
            work,
            _cublas_matmul(x, gate_up_proj),
            gate_up_proj=gate_up_proj,
            down_proj=down_proj,
            activation=activation,
        )
        out = _cublas_matmul(hidden, down_proj)[None]
        lora.expand(self.gpu, work, out, down_proj, shrunk=shrunk)
        return out

    def grouped_linear(
        self, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None = None
    ) -> Tensor:
        if groups.sorted_pairs is None:
            return gemv(self.gpu, self.lora, x, linear, groups, bias_weights)
        out = grouped.matmul(self.gpu, x, linear, groups, bias_weights)
        if self.lora:
            grouped.add_lora(self.gpu, self.lora, x, linear, groups, out)
        return out

    def rescale(self, partials: Partials, linear: Linear) -> Partials:
        if self.row_adapters.addresses is None:
            return partials
        return elementwise.rescale(self.gpu, self.row_adapters, partials, linear.module)

    def add_norm(
        self,
        updates: Sequence[Partials],
        residual: Tensor,
        norm: Norm | None,
        update_norm: Norm | None = None,
        scale: float | None = None,
    ) -> Tensor:
        return elementwise.add_norm(self.gpu, self.row_adapters, updates, residual, norm, update_norm, scale)

    def sum_normed(self, updates: tuple[Partials, Partials], norms: tuple[Norm, Norm]) -> Partials:
        return sum_normed(self.gpu, self.row_adapters, updates, norms)

    def sigmoid_gate(self, partials: Partials, logits: Partials) -> Partials:
        return sigmoid_gate(self.gpu, partials, logits)

    def per_layer_inputs(self, projected: Partials, embedded: Tensor, norm: Norm, scale: float) -> Tensor:
        return per_layer_inputs(self.gpu, self.row_adapters, projected, embedded, norm, scale)

    def activate(self, partials: Partials, activation: Activation, weights: Tensor | None = None) -> Tensor:
        return elementwise.activate(self.gpu, partials, activation, weights)

    def attention(
        self,
        qkv: Partials,
        cos_sin: Tensor,
        cache: KVCache,
        qk_norms: tuple[Norm, Norm] | None,
        options: AttentionOptions = PLAIN_ATTENTION,
        mean_squares: Tensor | None = None,
    ) -> Tensor:
        attention = self.attention_groups[cache.group]
        q, gates = rope_and_cache(
            self.gpu,
            self.row_adapters,
            qkv=qkv,
            cos_sin=cos_sin,
            positions=self.tables["positions"],
            slot_mapping=self.tables[f"slot_mapping/{cache.group}"],
            cache=cache.tensor,
            heads=attention.heads,
            qk_norms=qk_norms,
            options=options,
            mean_squares=mean_squares,
        )
        return attention.forward(
            q, None, cache.tensor, self.tables, sinks=options.sinks, gates=gates
        ).flatten(1)

    def qk_mean_squares(self, qkv: Partials, cache: KVCache) -> Tensor:
        return qk_mean_squares(self.gpu, qkv, self.attention_groups[cache.group].heads)

    def gated_delta(self, projected: Partials, weights: DeltaWeights, cache: StateCache) -> Tensor:
        assert self.delta
        return self.delta.forward(projected, weights, cache, self.row_adapters, self.tables)

    def store_latent(
        self, qkv: Partials, cos_sin: Tensor, cache: KVCache, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        return store_latent(
            self.gpu,
            self.row_adapters,
            qkv=qkv,
            cos_sin=cos_sin,
            positions=self.tables["positions"],
            slot_mapping=self.tables[f"slot_mapping/{cache.group}"],
            cache=cache.tensor,
            heads=self.attention_groups[cache.group].heads,
            norm=norm,
        )

    def latent_attention(self, q_latent: Tensor, q_rope: Tensor, cache: KVCache) -> Tensor:
        return self.attention_groups[cache.group].forward(q_latent, q_rope, cache.tensor, self.tables)

    def route(
        self, logits: Partials, routing: Routing, expert_scales: Tensor | None = None
    ) -> tuple[Groups, Tensor]:
        return route(self.gpu, logits, self.tables["slot_mapping/0"], routing, expert_scales)

    def head_groups(self, num_heads: int) -> Groups:
        if num_heads not in self._head_groups:
            token_ids = self.tables["token_ids"]
            heads = torch.arange(num_heads, dtype=torch.int32, device=token_ids.device)
            self._head_groups[num_heads] = make_groups(self.gpu, heads.repeat(len(token_ids), 1), num_heads)
        return self._head_groups[num_heads]
