"""The blocks of a layer. They know nothing of adapters: `ForwardOps` applies each row's own."""

from dataclasses import dataclass

from torch import Tensor

from lorakeet.kernels.backend import Activation, ForwardOps, Linear, Norm, Partials, Routing


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    out: Linear
    rotary: Tensor
    window: int
    head_norms: tuple[Norm, Norm] | None

    def __call__(self, ops: ForwardOps, x: Tensor, cache: Tensor) -> Partials:
        mixed = ops.attend(ops.linear(x, self.qkv), self.rotary, cache, self.window, self.head_norms)
        return ops.linear(mixed, self.out)


@dataclass(frozen=True)
class LatentAttention:
    """Attends to the compressed cache itself: the matrix that would expand it to keys is applied to the
    queries, and the one that would expand it to values, to the result."""

    qkv: Linear
    out: Linear
    rotary: Tensor
    norm: Norm
    keys: Linear
    values: Linear

    def __call__(self, ops: ForwardOps, x: Tensor, cache: Tensor) -> Partials:
        plain, rotated = ops.store_latent(ops.linear(x, self.qkv), self.rotary, cache, self.norm)
        rows, heads, _ = plain.shape
        plain = ops.rescale(plain.view(1, rows, -1), self.keys).view(rows * heads, -1)
        queries = ops.grouped_linear(plain, self.keys, ops.by_head).view(rows, heads, -1)
        mixed = ops.attend_latent(queries, rotated, cache).flatten(0, 1)
        values = ops.grouped_linear(mixed, self.values, ops.by_head).view(1, rows, -1)
        return ops.linear(ops.rescale(values, self.values)[0], self.out)


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, ops: ForwardOps, x: Tensor) -> list[Partials]:
        return [ops.linear(ops.activate(ops.linear(x, self.up), self.activation), self.down)]


@dataclass(frozen=True)
class Experts:
    router: Linear
    routing: Routing
    routed: Mlp
    shared: Mlp | None

    def __call__(self, ops: ForwardOps, x: Tensor) -> list[Partials]:
        groups, weights = ops.route(ops.linear(x, self.router), self.routing)
        inner = ops.activate(
            ops.grouped_linear(x, self.routed.up, groups)[None], self.routed.activation, weights
        )
        answers = ops.grouped_linear(inner, self.routed.down, groups).view(len(x), groups.per_row, -1)
        return [answers.transpose(0, 1), *(self.shared(ops, x) if self.shared else ())]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention | LatentAttention
    after_attention: Norm | None
    mlp_norm: Norm | None
    """With none, the MLP reads what attention reads."""
    mlp: Mlp | Experts
    after_mlp: Norm | None
