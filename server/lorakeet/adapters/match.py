"""Checks an adapter against its base model. Every tensor is either used or the reason for a refusal."""

from dataclasses import dataclass
from pathlib import Path

from lorakeet.adapters.config import LoraConfig, read_config
from lorakeet.adapters.embeddings import Vocabulary, pop_vocabulary
from lorakeet.adapters.factors import LoraWeights, pop_fused_experts, pop_lora_weights
from lorakeet.adapters.tensors import LazyTensor, Tensors, pop_tensor, read_tensors
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import Layout

_UNDECLARED = {
    "lora_magnitude_vector": "use_dora",
    "lora_B.bias": "lora_bias",
    "tokens_delta": "trainable_token_indices",
}


@dataclass(frozen=True)
class Adapter:
    config: LoraConfig
    modules: dict[str, LoraWeights]
    norms: dict[str, LazyTensor]
    """Norm weights from `modules_to_save`, by the name of the base tensor that each replaces."""
    vocabulary: Vocabulary | None


def read_adapter(folder: Path, layout: Layout) -> Adapter:
    config, tensors, spec = read_config(folder), read_tensors(folder), layout.spec
    modules = {}
    for module, shape in layout.shapes.items():
        if lora := pop_lora_weights(tensors, module, shape, config):
            if ".experts." in module and (lora.magnitude or lora.bias):
                raise AdapterError(
                    f"{module} is a routed expert, where use_dora and lora_bias cannot be served"
                )
            modules[module] = lora
    for layer in sorted(spec.experts.layers) if spec.experts else ():
        assert spec.experts
        fused = pop_fused_experts(
            tensors, f"model.layers.{layer}.mlp.experts", spec.hidden_size, spec.experts, config
        )
        if twice := fused.keys() & modules.keys():
            raise AdapterError(f"{min(twice)} is adapted twice: by itself, and among its layer's experts")
        modules |= fused
    adapter = Adapter(config, modules, _pop_norms(tensors, layout), pop_vocabulary(tensors, spec, config))
    if tensors:
        raise _unmatched(tensors)
    if not (adapter.modules or adapter.norms or adapter.vocabulary):
        raise AdapterError("it changes nothing, so it would answer as the base model does")
    return adapter


def _pop_norms(tensors: Tensors, layout: Layout) -> dict[str, LazyTensor]:
    parameters = ("weight", "bias") if layout.spec.family.layer_norm else ("weight",)
    sizes = {f"{norm.module}.{name}": norm.size for norm in layout.norms.values() for name in parameters}
    return {
        name: saved
        for name, size in sizes.items()
        if name in tensors and (saved := pop_tensor(tensors, (size,), name))
    }


def _unmatched(tensors: Tensors) -> AdapterError:
    first = min(tensors, key=lambda name: ("lora_A" not in name, name))
    for part, field in _UNDECLARED.items():
        if part in first:
            return AdapterError(
                f"{tensors[first].name} is in the file, but adapter_config.json has no {field} for it"
            )
    return AdapterError(
        f"{tensors[first].name} matches nothing that can be adapted in the base model"
        + (f", nor do {len(tensors) - 1} more tensors" if len(tensors) > 1 else "")
        + ". Was the adapter trained on another model, or for another task?"
    )
