"""What one tensor-parallel rank holds of a model: its heads, caches, shards and norms, numbered.

Loading the base and packing an adapter both follow this, so they cannot disagree.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from lorakeet.common.errors import ModelError
from lorakeet.kernels.kv_cache import AttentionHeads, CacheSpec, StateSpec
from lorakeet.kernels.quantized import FP8
from lorakeet.models.layer_spec import AttentionSpec
from lorakeet.models.shards import NormEntry, Shard, Sharder, Stack, whole
from lorakeet.models.spec import ModelSpec

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Layout:
    spec: ModelSpec
    tp_rank: int = 0
    tp_size: int = 1
    fp8_cache: bool = False

    def __post_init__(self) -> None:
        if not self._divides(self.tp_size):
            fitting = [str(tp_size) for tp_size in range(1, 17) if self._divides(tp_size)]
            first = self.spec.attentions[0]
            raise ModelError(
                f"{first.num_heads} attention heads over {first.num_kv_heads} KV heads, and the model's "
                f"other heads and MLPs, cannot be split among {self.tp_size} ranks. "
                f"These tensor parallel sizes work: {', '.join(fitting)}"
            )

    def _divides(self, tp_size: int) -> bool:
        widths = []
        for layer in self.spec.layers:
            attention = layer.attention
            heads = attention.num_key_heads if isinstance(attention, StateSpec) else attention.num_heads
            widths += [heads, layer.mlp_width, layer.experts.width if layer.experts else 0]
        kv_heads = (attention.num_kv_heads for attention in self.spec.attentions)
        return not any(n % tp_size for n in widths) and not any(n % tp_size and tp_size % n for n in kv_heads)

    def heads_of(self, attention: AttentionSpec) -> AttentionHeads:
        """KV heads are replicated where there are more ranks than KV heads."""
        latent_dim = attention.latent.size if attention.latent else 0
        return AttentionHeads(
            num_heads=attention.num_heads // self.tp_size,
            num_kv_heads=max(attention.num_kv_heads // self.tp_size, 1),
            head_dim=latent_dim + attention.head_dim,
            scale=attention.scale,
            softcap=attention.softcap,
            latent_dim=latent_dim,
        )

    @property
    def heads(self) -> AttentionHeads:
        """Of the first attention layer."""
        return self.heads_of(self.spec.attentions[0])

    def cache_spec(self, attention: AttentionSpec, dtype: torch.dtype, max_model_len: int) -> CacheSpec:
        """A window of at least max_model_len is full attention."""
        window = attention.window if attention.window < max_model_len else 0
        return CacheSpec(self.heads_of(attention), FP8 if self.fp8_cache else dtype, window)

    def cache_specs(self, dtype: torch.dtype, max_model_len: int) -> list[CacheSpec]:
        """One for each layer that has a KV cache of its own."""
        owners = (attention for attention in self.spec.attentions if attention.kv != "shared")
        return [self.cache_spec(attention, dtype, max_model_len) for attention in owners]

    @cached_property
    def state_specs(self) -> list[StateSpec]:
        """One for each recurrent layer. They are all equal."""
        return [
            replace(
                state,
                num_key_heads=state.num_key_heads // self.tp_size,
                num_value_heads=state.num_value_heads // self.tp_size,
            )
            for layer in self.spec.layers
            if isinstance(state := layer.attention, StateSpec)
        ]

    @property
    def state_spec(self) -> StateSpec | None:
        return next(iter(self.state_specs), None)

    @cached_property
    def vocab_shard_size(self) -> int:
        return -(-self.spec.vocab_size // self.tp_size)

    @cached_property
    def vocab(self) -> range:
        return range(self.spec.vocab_size)[self.tp_rank * self.vocab_shard_size :][: self.vocab_shard_size]

    def sharder(self, layer: int) -> Sharder:
        """The modules outside the layers count as the layer after the last."""
        prefix = f"model.layers.{layer}." if layer < self.spec.num_layers else "model."
        return Sharder(self.spec, self.tp_rank, self.tp_size, prefix)

    @cached_property
    def stacks(self) -> dict[tuple[int, str], Stack]:
        """By layer and role."""
        spec, entry = self.spec, 0
        stacks = {
            (index, role): stack
            for index, layer in enumerate(spec.layers)
            for role, stack in self.sharder(index).stacks(layer).items()
        }
        if size := spec.per_layer_input_size:
            outputs = {"per_layer_in": whole(spec.num_layers * size)}
            stack = self.sharder(spec.num_layers).column_parallel(spec.modules, outputs)
            stacks[spec.num_layers, "per_layer_in"] = stack
        for key, stack in stacks.items():
            stacks[key] = stack._replace(entry=entry)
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
        """By layer and role."""
        spec = self.spec
        norms = {
            (index, role): norm
            for index, layer in enumerate(spec.layers)
            for role, norm in self.sharder(index).norms(layer).items()
        }
        for role, size in ("final_norm", spec.hidden_size), ("per_layer_norm", spec.per_layer_input_size):
            if size:
                norms[spec.num_layers, role] = self.sharder(spec.num_layers).norm(role, whole(size))
        return {key: norms[key]._replace(entry=entry) for entry, key in enumerate(norms, len(self.parts))}

    @property
    def entries(self) -> int:
        return len(self.parts) + len(self.norms)

    @cached_property
    def parameters(self) -> int:
        spec = self.spec
        widths = (1 if spec.tie_word_embeddings else 2) * spec.hidden_size
        widths += spec.num_layers * spec.per_layer_input_size
        return self.vocab_shard_size * widths + sum(len(part.rows) * len(part.columns) for part in self.parts)

    def weight_bytes(self, dtype: torch.dtype, unquantized: Container[str] | None = None) -> int:
        """`unquantized` has the modules that the files hold so. Without it, the config's word is taken."""
        total, quantization = self.parameters * dtype.itemsize, self.spec.quantization
        if quantization is None:
            return total
        for stack in self.stacks.values():
            schemes = [quantization.stored_scheme_of(part.module, unquantized) for part in stack.parts]
            if stack.quantizable and not (stack.groups and len(set(schemes)) > 1):
                total += sum(
                    scheme.nbytes(part, dtype) - len(part.rows) * len(part.columns) * dtype.itemsize
                    for part, scheme in zip(stack.parts, schemes, strict=True)
                    if scheme
                )
        return total
