"""The blocks of a layer. They know nothing of adapters: `Step` applies each row's own."""

from dataclasses import dataclass

from torch import Tensor

from lorakeet.kernels.backend import Activation, Addends, Linear, Norm, Routing, Step


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    out: Linear
    rotary: Tensor
    window: int
    head_norms: tuple[Norm, Norm] | None

    def __call__(self, step: Step, x: Tensor, cache: Tensor) -> Addends:
        mixed = step.attend(step.project(x, self.qkv), self.rotary, cache, self.window, self.head_norms)
        return step.project(mixed, self.out)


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

    def __call__(self, step: Step, x: Tensor, cache: Tensor) -> Addends:
        plain, rotated = step.store_latent(step.project(x, self.qkv), self.rotary, cache, self.norm)
        rows, heads, _ = plain.shape
        plain = step.rescale(plain.view(1, rows, -1), self.keys).view(rows * heads, -1)
        queries = step.project_groups(plain, self.keys, step.by_head).view(rows, heads, -1)
        mixed = step.attend_latent(queries, rotated, cache).flatten(0, 1)
        values = step.project_groups(mixed, self.values, step.by_head).view(1, rows, -1)
        return step.project(step.rescale(values, self.values)[0], self.out)


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, step: Step, x: Tensor) -> list[Addends]:
        return [step.project(step.activate(step.project(x, self.up), self.activation), self.down)]


@dataclass(frozen=True)
class Experts:
    router: Linear
    routing: Routing
    routed: Mlp
    shared: Mlp | None

    def __call__(self, step: Step, x: Tensor) -> list[Addends]:
        groups, weights = step.route(step.project(x, self.router), self.routing)
        inner = step.activate(
            step.project_groups(x, self.routed.up, groups)[None], self.routed.activation, weights
        )
        answers = step.project_groups(inner, self.routed.down, groups).view(len(x), groups.per_row, -1)
        return [answers.transpose(0, 1), *(self.shared(step, x) if self.shared else ())]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention | LatentAttention
    after_attention: Norm | None
    mlp_norm: Norm | None
    """With none, the MLP reads what attention reads."""
    mlp: Mlp | Experts
    after_mlp: Norm | None
