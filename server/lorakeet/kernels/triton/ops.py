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
    sum_partials,
)
from lorakeet.kernels.quantized import Fp8Weight
from lorakeet.kernels.triton import base_matmul, elementwise, grouped, lora, lora_high_rank, matmul
from lorakeet.kernels.triton.adapter_table import RowAdapters
from lorakeet.kernels.triton.attention import PagedAttention
from lorakeet.kernels.triton.delta.launch import GatedDelta
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.grouped_gemv import gemv
from lorakeet.kernels.triton.lora_activation import expand_activate_shrink
from lorakeet.kernels.triton.lora_plan import HIGH_RANK, MAX_LOW_RANK, MAX_MODULES, PREFILL, LoraWork
from lorakeet.kernels.triton.norms import per_layer_inputs, qk_mean_squares, sum_normed
from lorakeet.kernels.triton.quantized.inputs import Fp8Input
from lorakeet.kernels.triton.rope import rope_and_cache
from lorakeet.kernels.triton.rope_latent import store_latent
from lorakeet.kernels.triton.routing import make_groups, route, sigmoid_gate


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
    _fp8_inputs: dict[int, tuple[Tensor, Fp8Input]] = field(default_factory=dict, init=False)
    """By a linear's first module: the input that an earlier kernel has made for it, and its copy in FP8."""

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
        gpu, graph, work, fp8_x = self.gpu, self.graph, self.lora, self._take_fp8_input(x, linear)
        if len(linear.output_sizes) > MAX_MODULES:
            raise ModelError(
                f"{len(linear.output_sizes)} linear modules are merged into one matrix, "
                f"and the Triton back end's LoRA kernels take at most {MAX_MODULES}"
            )
        if graph and (choice := matmul.choose(gpu, graph, linear, x.dtype)):
            out = matmul.matmul(gpu, choice, graph, x, linear, work, fp8_x)
        elif not work:
            out = base_matmul.multiply(gpu, x, linear, fp8_x=fp8_x)
        elif graph:
            out = self._linear_on_two_streams(x, linear, work, fp8_x)
        else:
            # Outside a graph, a second stream would cost the host more than it saves the GPU.
            kernels = lora_high_rank if work.tiling == HIGH_RANK else lora
            kernels.shrink(gpu, work, x, linear)
            out = base_matmul.multiply(gpu, x, linear, fp8_x=fp8_x)
            kernels.expand(gpu, work, out, linear)
        return self.rescale(out, linear)

    def _linear_on_two_streams(
        self, x: Tensor, linear: Linear, work: LoraWork, fp8_x: Fp8Input | None
    ) -> Partials:
        num_partials = base_matmul.count_partials(self.gpu, x, linear.weight)
        partials = x.new_empty(num_partials + 1, len(x), len(linear.weight))
        streams = torch.get_device_module("cuda" if x.is_cuda else "cpu")
        self.lora_stream.wait_stream(main_stream := streams.current_stream())
        with streams.stream(self.lora_stream):
            lora.shrink(self.gpu, work, x, linear)
            lora.expand(self.gpu, work, partials[-1], linear, accumulate=False)
        base_matmul.multiply(self.gpu, x, linear, partials[:-1], fp8_x)
        main_stream.wait_stream(self.lora_stream)
        return partials

    def _empty_fp8_input(self, like: Tensor, linear: Linear) -> Fp8Input | None:
        """For the kernel before `linear` to fill, if that is W8A8 for these rows."""
        if not isinstance(weight := linear.weight, Fp8Weight):
            return None
        choice = self.graph and matmul.choose(self.gpu, self.graph, linear, like.dtype)
        is_w8a8 = choice.is_w8a8 if choice else base_matmul.is_w8a8(self.gpu, weight, len(like), like.dtype)
        return Fp8Input.empty(len(like), weight) if is_w8a8 else None

    def _take_fp8_input(self, x: Tensor, linear: Linear) -> Fp8Input | None:
        source, copy = self._fp8_inputs.pop(linear.module, (None, None))
        return copy if source is x else None

    def mlp(self, x: Tensor, gate_up_proj: Linear, down_proj: Linear, activation: Activation) -> Partials:
        work = self.lora
        is_plain = activation.gated and activation.function != "clamped_silu"
        can_fuse = is_plain and not self.graph and self.row_adapters.addresses is None
        if not (can_fuse and work and work.tiling == PREFILL and work.max_rank <= MAX_LOW_RANK):
            fp8_hidden = self._empty_fp8_input(x, down_proj)
            hidden = elementwise.activate(
                self.gpu, self.linear(x, gate_up_proj), activation, None, fp8_hidden
            )
            if fp8_hidden:
                self._fp8_inputs[down_proj.module] = hidden, fp8_hidden
            return self.linear(hidden, down_proj)
        lora.shrink(self.gpu, work, x, gate_up_proj)
        gate_up = base_matmul.multiply(self.gpu, x, gate_up_proj, fp8_x=self._take_fp8_input(x, gate_up_proj))
        hidden, shrunk = expand_activate_shrink(
            self.gpu,
            work,
            sum_partials(gate_up),
            gate_up_proj=gate_up_proj,
            down_proj=down_proj,
            activation=activation,
        )
        out = base_matmul.multiply(self.gpu, hidden, down_proj)
        lora.expand(self.gpu, work, out, down_proj, shrunk=shrunk)
        return out

    def grouped_linear(
        self, x: Tensor, linear: Linear, groups: Groups, bias_weights: Tensor | None = None
    ) -> Partials:
        if groups.sorted_pairs is None:
            return gemv(self.gpu, self.lora, x, linear, groups, bias_weights)
        out = grouped.matmul(self.gpu, x, linear, groups, bias_weights)
        if self.lora:
            grouped.add_lora(self.gpu, self.lora, x, linear, groups, out)
        return out[None]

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
        feeds: Linear | None = None,
    ) -> Tensor:
        fp8_out = self._empty_fp8_input(residual, feeds) if feeds and norm else None
        out = elementwise.add_norm(
            self.gpu, self.row_adapters, updates, residual, norm, update_norm, scale, fp8_out
        )
        if feeds and fp8_out:
            self._fp8_inputs[feeds.module] = out, fp8_out
        return out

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
