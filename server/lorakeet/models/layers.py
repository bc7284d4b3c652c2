"""The blocks of a decoder layer. They know nothing of adapters: `ForwardOps` applies each row's own."""

from dataclasses import dataclass

from torch import Tensor

from lorakeet.kernels.backend import Activation, ForwardOps, KVCache, Linear, Norm, Partials, Routing
from lorakeet.kernels.kv_cache import CacheSpec


@dataclass(frozen=True, kw_only=True)
class Attention:
    cache_spec: CacheSpec
    qkv_proj: Linear
    o_proj: Linear
    cos_sin: Tensor
    qk_norms: tuple[Norm, Norm] | None

    def __call__(self, ops: ForwardOps, x: Tensor, cache: KVCache) -> Partials:
        out = ops.attention(ops.linear(x, self.qkv_proj), self.cos_sin, cache, self.qk_norms)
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
class Mlp:
    gate_up_proj: Linear
    """The up projection alone, if the activation is not gated."""
    down_proj: Linear
    activation: Activation

    def __call__(self, ops: ForwardOps, x: Tensor) -> list[Partials]:
        return [ops.mlp(x, self.gate_up_proj, self.down_proj, self.activation)]


@dataclass(frozen=True)
class Moe:
    router: Linear
    routing: Routing
    experts: Mlp
    """Its matrices have a group for each expert."""
    shared_experts: Mlp | None

    def __call__(self, ops: ForwardOps, x: Tensor) -> list[Partials]:
        groups, weights = ops.route(ops.linear(x, self.router), self.routing)
        gate_up = ops.grouped_linear(x, self.experts.gate_up_proj, groups)
        hidden = ops.activate(gate_up[None], self.experts.activation, weights)
        out = ops.grouped_linear(hidden, self.experts.down_proj, groups).view(len(x), groups.per_row, -1)
        # A row's top-k outputs are returned as partials, so that the next kernel sums them.
        return [out.transpose(0, 1), *(self.shared_experts(ops, x) if self.shared_experts else ())]


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    attention_norm: Norm
    attention: Attention | LatentAttention
    post_attention_norm: Norm | None
    """Applied to attention's output before it is added to the residual, as in Gemma 2."""
    mlp_norm: Norm | None
    """If this is None, the MLP runs in parallel with attention, on the same input."""
    mlp: Mlp | Moe
    post_mlp_norm: Norm | None
