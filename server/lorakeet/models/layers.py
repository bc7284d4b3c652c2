"""The blocks of a decoder layer. They know nothing of adapters: `ForwardOps` applies each row's own."""

from dataclasses import dataclass

from torch import Tensor, distributed

from lorakeet.kernels.backend import (
    Activation,
    AttentionOptions,
    DeltaWeights,
    ForwardOps,
    Groups,
    KVCache,
    Linear,
    Norm,
    Partials,
    Routing,
    StateCache,
)
from lorakeet.kernels.kv_cache import CacheSpec


@dataclass(frozen=True, kw_only=True)
class Attention:
    cache_spec: CacheSpec
    qkv_proj: Linear
    o_proj: Linear
    cos_sin: Tensor
    qk_norms: tuple[Norm, Norm] | None
    qk_norm_ranks: int
    """If QK-norm spans all heads, the number of ranks that they lie on. 0 if each head is normed alone."""
    options: AttentionOptions

    def __call__(self, ops: ForwardOps, x: Tensor, cache: KVCache) -> Partials:
        qkv, mean_squares = ops.linear(x, self.qkv_proj), None
        if self.qk_norm_ranks:
            mean_squares = ops.qk_mean_squares(qkv, cache)
            if self.qk_norm_ranks > 1:
                distributed.all_reduce(mean_squares.div_(self.qk_norm_ranks))
        out = ops.attention(qkv, self.cos_sin, cache, self.qk_norms, self.options, mean_squares)
        return ops.linear(out, self.o_proj)


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """MLA with absorbed weights, which attends to the compressed cache itself.

    The up-projection of the keys is applied to the queries instead, and that of the values to the result.
    """

    cache_spec: CacheSpec
    qkv_proj: Linear
    o_proj: Linear
    cos_sin: Tensor
    latent_norm: Norm
    k_up_proj: Linear
    v_up_proj: Linear

    def __call__(self, ops: ForwardOps, x: Tensor, cache: KVCache) -> Partials:
        q_nope, q_rope = ops.store_latent(ops.linear(x, self.qkv_proj), self.cos_sin, cache, self.latent_norm)
        num_rows, num_heads, _ = q_nope.shape
        heads = ops.head_groups(num_heads)
        # DoRA's gains on the keys' outputs become gains on the queries' inputs.
        q_nope = ops.rescale(q_nope.view(1, num_rows, -1), self.k_up_proj).view(num_rows * num_heads, -1)
        q_latent = ops.grouped_linear(q_nope, self.k_up_proj, heads).view(num_rows, num_heads, -1)
        out_latent = ops.latent_attention(q_latent, q_rope, cache).flatten(0, 1)
        out = ops.grouped_linear(out_latent, self.v_up_proj, heads).view(1, num_rows, -1)
        return ops.linear(ops.rescale(out, self.v_up_proj)[0], self.o_proj)


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention: a recurrent state of fixed size takes the place of the KV cache."""

    in_proj: Linear
    weights: DeltaWeights
    out_proj: Linear

    def __call__(self, ops: ForwardOps, x: Tensor, cache: StateCache) -> Partials:
        return ops.linear(ops.gated_delta(ops.linear(x, self.in_proj), self.weights, cache), self.out_proj)


@dataclass(frozen=True)
class Mlp:
    gate_up_proj: Linear
    """The up projection alone, if the activation is not gated."""
    down_proj: Linear
    activation: Activation

    def __call__(self, ops: ForwardOps, x: Tensor) -> list[Partials]:
        return [ops.mlp(x, self.gate_up_proj, self.down_proj, self.activation)]

    def routed(self, ops: ForwardOps, x: Tensor, groups: Groups, weights: Tensor) -> Partials:
        """For matrices with a group for each expert. A row's top-k outputs are its partials."""
        hidden = ops.activate(ops.grouped_linear(x, self.gate_up_proj, groups), self.activation, weights)
        bias_weights = None if self.down_proj.bias is None else weights
        out = ops.grouped_linear(hidden, self.down_proj, groups, bias_weights)
        return out.view(len(x), -1, out.shape[2]).transpose(0, 1)


@dataclass(frozen=True)
class Moe:
    router: Linear
    routing: Routing
    experts: Mlp
    shared_experts: Mlp | None

    def __call__(self, ops: ForwardOps, x: Tensor) -> list[Partials]:
        logits = ops.linear(x, self.router)
        routed = self.experts.routed(ops, x, *ops.route(logits, self.routing))
        shared = self.shared_experts(ops, x) if self.shared_experts else []
        if shared and self.routing.shared_gate:
            shared = [ops.sigmoid_gate(shared[0], logits)]
        return [routed, *shared]


@dataclass(frozen=True, kw_only=True)
class SideExperts:
    """Gemma 4's experts. They run beside the dense MLP, and apply norms of their own to the residual."""

    router_norm: Norm
    router: Linear
    routing: Routing
    expert_scales: Tensor
    input_norm: Norm
    experts: Mlp
    output_norms: tuple[Norm, Norm]
    """For the dense MLP's output and for the experts', before the two are added."""

    def __call__(self, ops: ForwardOps, residual: Tensor) -> list[Partials]:
        logits = ops.linear(ops.add_norm([], residual, self.router_norm), self.router)
        groups, weights = ops.route(logits, self.routing, self.expert_scales)
        return [self.experts.routed(ops, ops.add_norm([], residual, self.input_norm), groups, weights)]


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """Gemma 4's second embedding, which gives each layer an input of its own."""

    table: Tensor
    first_token: int
    is_sharded: bool
    scale: float
    in_proj: Linear
    norm: Norm

    def __call__(self, ops: ForwardOps, embedding: Tensor) -> Tensor:
        """[rows, layers, size]"""
        ops.embed(
            self.table, self.first_token, rows := embedding.new_empty(len(embedding), self.table.shape[1])
        )
        if self.is_sharded:
            distributed.all_reduce(rows)
        return ops.per_layer_inputs(ops.linear(embedding, self.in_proj), rows, self.norm, self.scale)


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """A layer's third block, in which the residual gates that input. Every rank computes it whole."""

    gate_proj: Linear
    out_proj: Linear
    activation: Activation
    output_norm: Norm

    def __call__(self, ops: ForwardOps, residual: Tensor, own_input: Tensor) -> list[Partials]:
        hidden = ops.activate(ops.linear(residual, self.gate_proj), self.activation, own_input)
        return [ops.linear(hidden, self.out_proj)]


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    attention_norm: Norm | None
    attention: Attention | LatentAttention | GatedDeltaNet
    post_attention_norm: Norm | None
    """Applied to attention's output before it is added to the residual, as in Gemma 2."""
    is_parallel: bool
    """The MLP runs beside attention, on the same input."""
    mlp_norm: Norm | None
    mlp: Mlp | Moe
    side_experts: SideExperts | None
    post_mlp_norm: Norm | None
    per_layer_input: PerLayerInput | None
    scale: float | None
    """Multiplies the residual at the layer's end."""

    @property
    def shares_cache(self) -> bool:
        return isinstance(self.attention, Attention) and self.attention.options.kv == "shared"

    @property
    def attention_input(self) -> Linear:
        """The first linear to read the result of `attention_norm`."""
        return (
            self.attention.in_proj if isinstance(self.attention, GatedDeltaNet) else self.attention.qkv_proj
        )

    @property
    def mlp_input(self) -> Linear | None:
        """The same for `mlp_norm`. Experts prepare their own input."""
        return self.mlp.gate_up_proj if isinstance(self.mlp, Mlp) else None

    @property
    def kind(self) -> tuple[object, ...]:
        """Layers of one kind launch the same kernels."""
        attention = self.attention
        cache_spec = None if isinstance(attention, GatedDeltaNet) else attention.cache_spec
        return type(self.mlp), cache_spec, isinstance(attention, Attention) and attention.options.kv
