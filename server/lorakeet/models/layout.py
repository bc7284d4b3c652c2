"""Which part of each of a model's matrices one rank holds, and which of them it stacks.

Loading the base and packing an adapter both follow this, so they cannot disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import Heads
from lorakeet.models.spec import ExpertsSpec, LatentSpec, ModelSpec

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

Share = tuple[int, range]
"""A whole width, and this rank's part of it."""


@dataclass(frozen=True)
class Part:
    """One rank's share of a linear module of the checkpoint."""

    module: str
    shape: tuple[int, int]
    """Of the whole weight: outputs, inputs."""
    rows: range
    columns: range
    bias: bool

    @property
    def splits_inputs(self) -> bool:
        return len(self.columns) < self.shape[1]


class Stack(NamedTuple):
    """The parts of one `Linear`: those of each group in turn, if it has groups."""

    parts: tuple[Part, ...]
    groups: int = 0
    transposed: bool = False
    """It multiplies from the other side, as latent attention does with the matrix of the keys."""
    entry: int = 0
    """Its first part's, in an adapter's table."""


class NormPart(NamedTuple):
    module: str
    size: int
    entry: int


def _all(width: int) -> Share:
    return width, range(width)


@dataclass(frozen=True)
class Layout:
    """The projections that read the residual are split by outputs, and those that write it by inputs."""

    spec: ModelSpec
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        spec = self.spec
        if not self._divides(self.ranks):
            fitting = [str(ranks) for ranks in range(1, 17) if self._divides(ranks)]
            raise ModelError(
                f"{spec.query_heads} attention heads over {spec.kv_heads} KV heads, and the model's MLPs, "
                f"cannot be split among {self.ranks} ranks. "
                f"These tensor parallel sizes work: {', '.join(fitting)}"
            )

    def _divides(self, ranks: int) -> bool:
        spec = self.spec
        widths = [spec.query_heads, spec.intermediate, spec.experts.width if spec.experts else 0]
        return (spec.kv_heads % ranks == 0 or ranks % spec.kv_heads == 0) and not any(
            n % ranks for n in widths
        )

    @cached_property
    def heads(self) -> Heads:
        """Where ranks outnumber KV heads, several hold the same one."""
        spec, latent = self.spec, self.spec.latent.size if self.spec.latent else 0
        counts = spec.query_heads // self.ranks, max(spec.kv_heads // self.ranks, 1)
        return Heads(*counts, latent + spec.head_size, spec.attention_scale, spec.attention_cap, latent)

    @cached_property
    def vocab_share(self) -> int:
        return -(-self.spec.vocab // self.ranks)

    @cached_property
    def vocab(self) -> range:
        return range(self.spec.vocab)[self.rank * self.vocab_share :][: self.vocab_share]

    @cached_property
    def stacks(self) -> dict[tuple[int, str], Stack]:
        """By layer and role."""
        stacks, entry = {}, 0
        for layer in range(self.spec.layers):
            for role, stack in self._layer(layer):
                stacks[layer, role] = stack._replace(entry=entry)
                entry += len(stack.parts)
        return stacks

    @cached_property
    def parts(self) -> list[Part]:
        return [part for stack in self.stacks.values() for part in stack.parts]

    @cached_property
    def parts_by_name(self) -> list[tuple[Stack, int]]:
        """Each as its stack and its place there, in the order that safetensors files have."""
        places = [(stack, place) for stack in self.stacks.values() for place in range(len(stack.parts))]
        return sorted(places, key=lambda found: found[0].parts[found[1]].module)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of the linear modules, by name."""
        return {part.module: part.shape for part in self.parts}

    @cached_property
    def norms(self) -> dict[tuple[int, str], NormPart]:
        """By layer and role. The final norm is in the layer after the last."""
        spec = self.spec
        sizes = dict.fromkeys(["attention_norm", "after_attention", "mlp_norm", "after_mlp"], spec.hidden)
        sizes |= dict.fromkeys(["q_norm", "k_norm"], spec.head_size)
        own = {role: (spec.modules[role], size) for role, size in sizes.items() if role in spec.modules}
        if spec.latent:
            own["latent_norm"] = "self_attn.kv_a_layernorm", spec.latent.size
        norms = {
            (layer, role): (f"model.layers.{layer}.{name}", size)
            for layer in range(spec.layers)
            for role, (name, size) in own.items()
        }
        norms[spec.layers, "final_norm"] = f"model.{spec.modules['final_norm']}", spec.hidden
        return {key: NormPart(*norms[key], entry) for entry, key in enumerate(norms, len(self.parts))}

    @property
    def entries(self) -> int:
        return len(self.parts) + len(self.norms)

    @cached_property
    def parameters(self) -> int:
        tables = (1 if self.spec.tied else 2) * self.vocab_share * self.spec.hidden
        return tables + sum(len(part.rows) * len(part.columns) for part in self.parts)

    def _layer(self, layer: int) -> Iterator[tuple[str, Stack]]:
        spec = self.spec
        stacks = self._latent_attention(spec.latent) if spec.latent else self._attention()
        if spec.experts and layer in spec.experts.layers:
            stacks |= self._experts(spec.experts)
        else:
            stacks |= self._mlp(spec.modules, spec.intermediate)
        for role, stack in stacks.items():
            parts = (replace(part, module=f"model.layers.{layer}.{part.module}") for part in stack.parts)
            yield role, stack._replace(parts=tuple(parts))

    def _attention(self) -> dict[str, Stack]:
        spec, size = self.spec, self.spec.head_size
        first = self.rank * spec.kv_heads // self.ranks
        kv = spec.kv_heads * size, range(first * size, (first + self.heads.kv) * size)
        queries = self._share(spec.query_heads * size)
        return {
            "qkv": self._readers(spec.modules, {"q": queries, "k": kv, "v": kv}),
            "out": self._writer(spec.modules, "o", queries),
        }

    def _latent_attention(self, latent: LatentSpec) -> dict[str, Stack]:
        spec, both = self.spec, latent.key + latent.value
        shape, heads = (spec.query_heads * both, latent.size), self._share(spec.query_heads)[1]

        def by_head(first: int, count: int) -> tuple[Part, ...]:
            rows = (range(head * both + first, head * both + first + count) for head in heads)
            return tuple(Part("self_attn.kv_b_proj", shape, own, range(latent.size), False) for own in rows)

        queries = self._share(spec.query_heads * (latent.key + spec.head_size))
        names = {"query": spec.modules["q"], "k": "self_attn.kv_a_proj_with_mqa"}
        return {
            "qkv": self._readers(names, {"query": queries, "k": _all(self.heads.size)}),
            "keys": Stack(by_head(0, latent.key), len(heads), transposed=True),
            "values": Stack(by_head(latent.key, latent.value), len(heads)),
            "out": self._writer(spec.modules, "o", self._share(spec.query_heads * latent.value)),
        }

    def _mlp(self, names: dict[str, str], width: int) -> dict[str, Stack]:
        inner = self._share(width)
        readers = self._readers(names, {role: inner for role in ("gate", "up") if role in names})
        return {"up": readers, "down": self._writer(names, "down", inner)}

    def _experts(self, experts: ExpertsSpec) -> dict[str, Stack]:
        def mlp(prefix: str, width: int) -> dict[str, Stack]:
            return self._mlp({role: f"mlp.{prefix}.{role}_proj" for role in ("gate", "up", "down")}, width)

        stacks = {"router": self._readers({"router": "mlp.gate"}, {"router": _all(experts.count)})}
        each = [mlp(f"experts.{index}", experts.width) for index in range(experts.count)]
        for role in "up", "down":
            stacks[f"experts_{role}"] = Stack(
                tuple(part for one in each for part in one[role].parts), experts.count
            )
        return stacks | (mlp("shared_experts", experts.shared_width) if experts.shared_width else {})

    def _readers(self, names: dict[str, str], outputs: dict[str, Share]) -> Stack:
        parts, hidden = [], self.spec.hidden
        for role, (_, rows) in outputs.items():
            # Roles that name one module lie in it one after another.
            fused = [other for other in outputs if names[other] == names[role]]
            widths = [outputs[other][0] for other in fused]
            before = sum(widths[: fused.index(role)])
            rows = range(before + rows.start, before + rows.stop)
            parts.append(
                Part(names[role], (sum(widths), hidden), rows, range(hidden), role in self.spec.biased)
            )
        return Stack(tuple(parts))

    def _writer(self, names: dict[str, str], role: str, inputs: Share) -> Stack:
        hidden, bias = self.spec.hidden, role in self.spec.biased
        return Stack((Part(names[role], (hidden, inputs[0]), range(hidden), inputs[1], bias),))

    def _share(self, width: int) -> Share:
        return width, range(self.rank * width // self.ranks, (self.rank + 1) * width // self.ranks)
