"""Cuts one layer's modules into one tensor-parallel rank's shards, and says which of them are merged.

The split is Megatron's: q, k, v, gate and up are column-parallel, and o and down are row-parallel.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from lorakeet.kernels.kv_cache import StateSpec
from lorakeet.models.layer_spec import AttentionSpec, ExpertsSpec, LatentSpec, LayerSpec
from lorakeet.models.spec import ModelSpec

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
    unfused: "Shard | None" = None
    """The same rows in a module that only adapters have: Tinker trains in_proj_qkv as three."""

    @property
    def splits_inputs(self) -> bool:
        return len(self.columns) < self.shape[1]


class Stack(NamedTuple):
    """The shards that are merged into one `Linear`. For a grouped matmul, those of each group in turn."""

    parts: tuple[Shard, ...]
    groups: int = 0
    transposed: bool = False
    """The matrix is applied transposed, as MLA's absorbed up-projection of the keys is."""
    quantizable: bool = True
    """Routers and MLA's up-projections are small, and are held unquantized whatever the checkpoint has."""
    entry: int = 0
    """Its first shard's index in an adapter's table."""


class NormEntry(NamedTuple):
    module: str
    size: int
    """Of the whole weight."""
    shard: range
    offset: float
    """Added to the weight."""
    entry: int = 0


def whole(width: int) -> ShardRange:
    return width, range(width)


@dataclass(frozen=True)
class Sharder:
    spec: ModelSpec
    tp_rank: int
    tp_size: int
    prefix: str
    """Of the modules' names, such as `model.layers.0.`"""

    def shard(self, width: int) -> ShardRange:
        return width, range(self.tp_rank * width // self.tp_size, (self.tp_rank + 1) * width // self.tp_size)

    def stacks(self, layer: LayerSpec) -> dict[str, Stack]:
        """By role."""
        modules, attention = self.spec.modules, layer.attention
        if isinstance(attention, StateSpec):
            stacks = self._gated_delta(attention)
        elif attention.latent:
            stacks = self._latent_attention(attention, attention.latent)
        else:
            stacks = self._attention(attention)
        if layer.experts:
            stacks |= self._experts(layer.experts)
        if layer.mlp_width:
            names = _mlp_names(modules["shared_experts"]) if layer.experts else modules
            stacks |= self._mlp(names, layer.mlp_width)
        if size := self.spec.per_layer_input_size:
            stacks["per_layer_gate"] = self.column_parallel(modules, {"per_layer_gate": whole(size)})
            stacks["per_layer_out"] = self._row_parallel(modules, "per_layer_out", whole(size))
        return stacks

    def norms(self, layer: LayerSpec) -> dict[str, NormEntry]:
        """By role."""
        spec, attention = self.spec, layer.attention
        roles = ["attention_norm", "after_attention", "mlp_norm", "after_mlp"]
        if layer.experts:
            roles += ["router_norm", "experts_norm", "after_shared_experts", "after_experts"]
        if spec.per_layer_input_size:
            roles.append("after_per_layer")
        sizes = dict.fromkeys(roles, whole(spec.hidden_size))
        if isinstance(attention, StateSpec):
            sizes["delta_norm"] = whole(attention.value_dim)
        elif attention.latent:
            sizes["latent_norm"] = whole(attention.latent.size)
        elif spec.family.qk_norm_spans_heads:
            sizes["q_norm"] = self.shard(attention.num_heads * attention.head_dim)
            sizes["k_norm"] = self._kv(attention)
        else:
            roles = ["q_norm"] if attention.kv == "shared" else ["q_norm", "k_norm"]
            sizes |= dict.fromkeys(roles, whole(attention.head_dim))
        return {role: self.norm(role, size) for role, size in sizes.items() if role in spec.modules}

    def norm(self, role: str, size: ShardRange) -> NormEntry:
        offset = 0.0 if role == "delta_norm" else self.spec.family.norm_offset
        return NormEntry(self.prefix + self.spec.modules[role], *size, offset)

    def _kv(self, attention: AttentionSpec) -> ShardRange:
        """KV heads are replicated where there are more ranks than KV heads."""
        count, size = attention.num_kv_heads, attention.head_dim
        first = self.tp_rank * count // self.tp_size
        return count * size, range(first * size, (first + max(count // self.tp_size, 1)) * size)

    def _attention(self, attention: AttentionSpec) -> dict[str, Stack]:
        modules, width = self.spec.modules, attention.num_heads * attention.head_dim
        kv_roles = {"separate": "kv", "values_from_keys": "k", "shared": ""}[attention.kv]
        outputs = {"q": self.shard(width * (2 if self.spec.family.gated_attention else 1))}
        return {
            "qkv": self.column_parallel(modules, outputs | dict.fromkeys(kv_roles, self._kv(attention))),
            "out": self._row_parallel(modules, "o", self.shard(width)),
        }

    def _latent_attention(self, attention: AttentionSpec, latent: LatentSpec) -> dict[str, Stack]:
        modules, num_heads, both = self.spec.modules, attention.num_heads, latent.key + latent.value
        shape, heads = (num_heads * both, latent.size), self.shard(num_heads)[1]

        def by_head(first: int, count: int) -> tuple[Shard, ...]:
            rows = (range(head * both + first, head * both + first + count) for head in heads)
            name = self.prefix + "self_attn.kv_b_proj"
            return tuple(Shard(name, shape, own, range(latent.size), False) for own in rows)

        outputs = {
            "query": self.shard(num_heads * (latent.key + attention.head_dim)),
            "k": whole(latent.size + attention.head_dim),
        }
        return {
            "qkv": self.column_parallel(
                {"query": modules["q"], "k": "self_attn.kv_a_proj_with_mqa"}, outputs
            ),
            "keys": Stack(by_head(0, latent.key), len(heads), transposed=True, quantizable=False),
            "values": Stack(by_head(latent.key, latent.value), len(heads), quantizable=False),
            "out": self._row_parallel(modules, "o", self.shard(num_heads * latent.value)),
        }

    def _gated_delta(self, state: StateSpec) -> dict[str, Stack]:
        block, heads = self.spec.modules["delta"], self.shard(state.num_value_heads)
        keys = self.shard(state.num_key_heads * state.key_dim)
        values = self.shard(state.num_value_heads * state.value_dim)
        qkv = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values}
        outputs = qkv | {"in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        apart = {role: f"{block}.{role}" for role in [*outputs, "out_proj"]}
        parts = self.column_parallel(apart | dict.fromkeys(qkv, f"{block}.in_proj_qkv"), outputs).parts
        unfused = self.column_parallel(apart, qkv).parts
        fused = (replace(part, unfused=alone) for part, alone in zip(parts, unfused, strict=False))
        return {
            "qkv": Stack((*fused, *parts[len(qkv) :])),
            "out": self._row_parallel(apart, "out_proj", values),
        }

    def _mlp(self, names: dict[str, str], width: int) -> dict[str, Stack]:
        inner = self.shard(width)
        gate_up = self.column_parallel(names, {role: inner for role in ("gate", "up") if role in names})
        return {"up": gate_up, "down": self._row_parallel(names, "down", inner)}

    def _experts(self, experts: ExpertsSpec) -> dict[str, Stack]:
        modules, count = self.spec.modules, experts.num_experts
        outputs = {"router": whole(count)} | (
            {"shared_gate": whole(1)} if experts.routing.shared_gate else {}
        )
        stacks = {"router": self.column_parallel(modules, outputs)._replace(quantizable=False)}
        each = [
            self._mlp(_mlp_names(f"{modules['experts']}.{index}"), experts.width) for index in range(count)
        ]
        for role in "up", "down":
            stacks[f"experts_{role}"] = Stack(tuple(part for one in each for part in one[role].parts), count)
        return stacks

    def column_parallel(self, names: dict[str, str], outputs: dict[str, ShardRange]) -> Stack:
        parts, hidden = [], self.spec.hidden_size
        for role, (_, rows) in outputs.items():
            # A checkpoint may fuse several roles in one module, as Phi-3's qkv_proj does.
            fused = [other for other in outputs if names[other] == names[role]]
            widths = [outputs[other][0] for other in fused]
            before = sum(widths[: fused.index(role)])
            rows, bias = range(before + rows.start, before + rows.stop), role in self.spec.biased
            parts.append(Shard(self.prefix + names[role], (sum(widths), hidden), rows, range(hidden), bias))
        return Stack(tuple(parts))

    def _row_parallel(self, names: dict[str, str], role: str, inputs: ShardRange) -> Stack:
        hidden, bias = self.spec.hidden_size, role in self.spec.biased
        return Stack((Shard(self.prefix + names[role], (hidden, inputs[0]), range(hidden), inputs[1], bias),))


def _mlp_names(module: str) -> dict[str, str]:
    return {role: f"{module}.{role}_proj" for role in ("gate", "up", "down")}
