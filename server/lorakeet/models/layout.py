"""Which shard of each of a model's matrices one tensor-parallel rank holds, and which of them it merges.

Loading the base and packing an adapter both follow this, so they cannot disagree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from lorakeet.common.errors import ModelError
from lorakeet.kernels.kv_cache import AttentionHeads, CacheSpec
from lorakeet.models.spec import ExpertsSpec, LatentSpec, ModelSpec

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

ShardRange = tuple[int, range]
"""A dimension's full size, and this rank's range of it."""


@dataclass(frozen=True)
class Shard:
    """One rank's shard of a linear module of the checkpoint."""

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
    """The shards that are merged into one `Linear`. For a grouped matmul, those of each group in turn."""

    parts: tuple[Shard, ...]
    groups: int = 0
    transposed: bool = False
    """The matrix is applied transposed, as MLA's absorbed up-projection of the keys is."""
    entry: int = 0
    """Its first shard's index in an adapter's table."""


class NormEntry(NamedTuple):
    module: str
    size: int
    entry: int


def _all(width: int) -> ShardRange:
    return width, range(width)


@dataclass(frozen=True)
class Layout:
    """Megatron's split: q, k, v, gate and up are column-parallel, and o and down are row-parallel."""

    spec: ModelSpec
    tp_rank: int = 0
    tp_size: int = 1

    def __post_init__(self) -> None:
        spec = self.spec
        if not self._divides(self.tp_size):
            fitting = [str(tp_size) for tp_size in range(1, 17) if self._divides(tp_size)]
            raise ModelError(
                f"{spec.num_heads} attention heads over {spec.num_kv_heads} KV heads, and the model's MLPs, "
                f"cannot be split among {self.tp_size} ranks. "
                f"These tensor parallel sizes work: {', '.join(fitting)}"
            )

    def _divides(self, tp_size: int) -> bool:
        spec = self.spec
        widths = [spec.num_heads, spec.intermediate_size, spec.experts.width if spec.experts else 0]
        return (spec.num_kv_heads % tp_size == 0 or tp_size % spec.num_kv_heads == 0) and not any(
            n % tp_size for n in widths
        )

    @cached_property
    def heads(self) -> AttentionHeads:
        """KV heads are replicated where there are more ranks than KV heads."""
        spec, latent_dim = self.spec, self.spec.latent.size if self.spec.latent else 0
        return AttentionHeads(
            num_heads=spec.num_heads // self.tp_size,
            num_kv_heads=max(spec.num_kv_heads // self.tp_size, 1),
            head_dim=latent_dim + spec.head_dim,
            scale=spec.attention_scale,
            softcap=spec.attention_softcap,
            latent_dim=latent_dim,
        )

    def cache_specs(self, dtype: torch.dtype, max_model_len: int) -> list[CacheSpec]:
        """The cache that each layer declares. A window of at least max_model_len is full attention."""
        windows = (window if window < max_model_len else 0 for window in self.spec.windows)
        return [CacheSpec(self.heads, dtype, window) for window in windows]

    @cached_property
    def vocab_shard_size(self) -> int:
        return -(-self.spec.vocab_size // self.tp_size)

    @cached_property
    def vocab(self) -> range:
        return range(self.spec.vocab_size)[self.tp_rank * self.vocab_shard_size :][: self.vocab_shard_size]

    @cached_property
    def stacks(self) -> dict[tuple[int, str], Stack]:
        """By layer and role."""
        stacks, entry = {}, 0
        for layer in range(self.spec.num_layers):
            for role, stack in self._layer(layer):
                stacks[layer, role] = stack._replace(entry=entry)
                entry += len(stack.parts)
        return stacks

    @cached_property
    def parts(self) -> list[Shard]:
        return [part for stack in self.stacks.values() for part in stack.parts]

    @cached_property
    def parts_by_name(self) -> list[tuple[Stack, int]]:
        """Each shard as its stack and its index there, sorted by name as in a safetensors file."""
        places = [(stack, place) for stack in self.stacks.values() for place in range(len(stack.parts))]
        return sorted(places, key=lambda found: found[0].parts[found[1]].module)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of the linear modules, by name."""
        return {part.module: part.shape for part in self.parts}

    @cached_property
    def norms(self) -> dict[tuple[int, str], NormEntry]:
        """By layer and role. The final norm is in the layer after the last."""
        spec = self.spec
        sizes = dict.fromkeys(
            ["attention_norm", "after_attention", "mlp_norm", "after_mlp"], spec.hidden_size
        )
        sizes |= dict.fromkeys(["q_norm", "k_norm"], spec.head_dim)
        own = {role: (spec.modules[role], size) for role, size in sizes.items() if role in spec.modules}
        if spec.latent:
            own["latent_norm"] = "self_attn.kv_a_layernorm", spec.latent.size
        norms = {
            (layer, role): (f"model.layers.{layer}.{name}", size)
            for layer in range(spec.num_layers)
            for role, (name, size) in own.items()
        }
        norms[spec.num_layers, "final_norm"] = f"model.{spec.modules['final_norm']}", spec.hidden_size
        return {key: NormEntry(*norms[key], entry) for entry, key in enumerate(norms, len(self.parts))}

    @property
    def entries(self) -> int:
        return len(self.parts) + len(self.norms)

    @cached_property
    def parameters(self) -> int:
        tables = (1 if self.spec.tie_word_embeddings else 2) * self.vocab_shard_size * self.spec.hidden_size
        return tables + sum(len(part.rows) * len(part.columns) for part in self.parts)

    def _layer(self, layer: int) -> Iterator[tuple[str, Stack]]:
        spec = self.spec
        stacks = self._latent_attention(spec.latent) if spec.latent else self._attention()
        if spec.experts and layer in spec.experts.layers:
            stacks |= self._experts(spec.experts)
        else:
            stacks |= self._mlp(spec.modules, spec.intermediate_size)
        for role, stack in stacks.items():
            parts = (replace(part, module=f"model.layers.{layer}.{part.module}") for part in stack.parts)
            yield role, stack._replace(parts=tuple(parts))

    def _attention(self) -> dict[str, Stack]:
        spec, size = self.spec, self.spec.head_dim
        first = self.tp_rank * spec.num_kv_heads // self.tp_size
        kv = spec.num_kv_heads * size, range(first * size, (first + self.heads.num_kv_heads) * size)
        queries = self._shard(spec.num_heads * size)
        return {
            "qkv": self._column_parallel(spec.modules, {"q": queries, "k": kv, "v": kv}),
            "out": self._row_parallel(spec.modules, "o", queries),
        }

    def _latent_attention(self, latent: LatentSpec) -> dict[str, Stack]:
        spec, both = self.spec, latent.key + latent.value
        shape, heads = (spec.num_heads * both, latent.size), self._shard(spec.num_heads)[1]

        def by_head(first: int, count: int) -> tuple[Shard, ...]:
            rows = (range(head * both + first, head * both + first + count) for head in heads)
            return tuple(Shard("self_attn.kv_b_proj", shape, own, range(latent.size), False) for own in rows)

        queries = self._shard(spec.num_heads * (latent.key + spec.head_dim))
        names = {"query": spec.modules["q"], "k": "self_attn.kv_a_proj_with_mqa"}
        return {
            "qkv": self._column_parallel(names, {"query": queries, "k": _all(self.heads.head_dim)}),
            "keys": Stack(by_head(0, latent.key), len(heads), transposed=True),
            "values": Stack(by_head(latent.key, latent.value), len(heads)),
            "out": self._row_parallel(spec.modules, "o", self._shard(spec.num_heads * latent.value)),
        }

    def _mlp(self, names: dict[str, str], width: int) -> dict[str, Stack]:
        inner = self._shard(width)
        gate_up = self._column_parallel(names, {role: inner for role in ("gate", "up") if role in names})
        return {"up": gate_up, "down": self._row_parallel(names, "down", inner)}

    def _experts(self, experts: ExpertsSpec) -> dict[str, Stack]:
        def mlp(prefix: str, width: int) -> dict[str, Stack]:
            return self._mlp({role: f"mlp.{prefix}.{role}_proj" for role in ("gate", "up", "down")}, width)

        stacks = {
            "router": self._column_parallel({"router": "mlp.gate"}, {"router": _all(experts.num_experts)})
        }
        each = [mlp(f"experts.{index}", experts.width) for index in range(experts.num_experts)]
        for role in "up", "down":
            stacks[f"experts_{role}"] = Stack(
                tuple(part for one in each for part in one[role].parts), experts.num_experts
            )
        return stacks | (mlp("shared_experts", experts.shared_width) if experts.shared_width else {})

    def _column_parallel(self, names: dict[str, str], outputs: dict[str, ShardRange]) -> Stack:
        parts, hidden = [], self.spec.hidden_size
        for role, (_, rows) in outputs.items():
            # A checkpoint may fuse several roles in one module, as Phi-3's qkv_proj does.
            fused = [other for other in outputs if names[other] == names[role]]
            widths = [outputs[other][0] for other in fused]
            before = sum(widths[: fused.index(role)])
            rows = range(before + rows.start, before + rows.stop)
            parts.append(
                Shard(names[role], (sum(widths), hidden), rows, range(hidden), role in self.spec.biased)
            )
        return Stack(tuple(parts))

    def _row_parallel(self, names: dict[str, str], role: str, inputs: ShardRange) -> Stack:
        hidden, bias = self.spec.hidden_size, role in self.spec.biased
        return Stack((Shard(names[role], (hidden, inputs[0]), range(hidden), inputs[1], bias),))

    def _shard(self, width: int) -> ShardRange:
        return width, range(self.tp_rank * width // self.tp_size, (self.tp_rank + 1) * width // self.tp_size)
