"""Checks an adapter against its base model. Every tensor is used, skipped for a reason, or refused."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from lorakeet.adapters.config import LoraConfig, read_config
from lorakeet.adapters.declared_base import declared_base_warning
from lorakeet.adapters.embeddings import Vocabulary, pop_vocabulary
from lorakeet.adapters.experts import pop_fused_experts
from lorakeet.adapters.factors import EMBEDDING_KEYS, LINEAR_KEYS, LoraWeights, pop_lora_weights
from lorakeet.adapters.targets import Targets
from lorakeet.adapters.tensors import FLOAT_DTYPES, LazyTensor, Tensors, pop_tensor, read_tensors
from lorakeet.adapters.unused import pop_skipped, unused_tensor_error
from lorakeet.adapters.warnings import undeclared_targets_warning, unknown_fields_warning, untrained_warning
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import EMBEDDING, HEAD, Layout


@dataclass(frozen=True)
class Adapter:
    config: LoraConfig
    modules: dict[str, LoraWeights]
    norms: dict[str, LazyTensor]
    """Saved norm weights and biases, by the name of the base tensor that each replaces."""
    vocabulary: Vocabulary | None
    biases: dict[str, LazyTensor] = field(default_factory=dict)
    """Biases of the base model's linear modules that were trained (PEFT's `bias`), by module."""
    skipped: Counter[str] = field(default_factory=Counter)
    """How many tensors of each kind generating text never uses."""
    warnings: tuple[str, ...] = ()

    @property
    def loras(self) -> dict[str, LoraWeights]:
        """`modules`, with the embedding's and the LM head's."""
        if not self.vocabulary:
            return self.modules
        layers = {EMBEDDING: self.vocabulary.embedding, HEAD: self.vocabulary.head}
        return self.modules | {name: layer.lora for name, layer in layers.items() if layer.lora}


def read_adapter(folder: Path, layout: Layout, base_name: str = "") -> Adapter:
    """`base_name` is the base model's repository on the hub, or else its source."""
    config, tensors, spec = read_config(folder), read_tensors(folder), layout.spec
    not_float = {name: tensor for name, tensor in tensors.items() if tensor.dtype not in FLOAT_DTYPES}
    targets = Targets(config, layout, _text_model_names(tensors))
    if config.modules_to_save:
        _check_modules_to_save(tensors, layout, targets)
    _check_saved_base_parameters(tensors, layout, targets)
    modules = _pop_linear_loras(tensors, layout, targets)
    layout_warnings: list[str] = []
    if spec.experts:
        fused, layout_warnings = pop_fused_experts(tensors, spec, targets)
        if twice := fused.keys() & modules.keys():
            raise AdapterError(f"{min(twice)} is adapted twice: by itself, and among its layer's experts")
        modules |= fused
    adapter = Adapter(
        config=config,
        modules=modules,
        vocabulary=pop_vocabulary(tensors, spec, targets),
        norms=_pop_norms(tensors, layout) if tensors else {},
        biases=_pop_biases(tensors, layout) if tensors else {},
        skipped=pop_skipped(tensors, layout),
    )
    if tensors:
        raise unused_tensor_error(tensors, layout, config)
    pop_skipped(not_float, layout)
    for tensor in not_float.values():
        raise AdapterError(f"{tensor.name} is {tensor.dtype}, but must be float32, float16 or bfloat16")
    _check_it_has_an_effect(adapter)
    warnings = (
        *layout_warnings,
        untrained_warning(adapter.loras.values()),
        undeclared_targets_warning(config, adapter.loras, spec.family),
        declared_base_warning(config.base_model_name_or_path, layout.spec, base_name),
        unknown_fields_warning(config),
    )
    return replace(adapter, warnings=tuple(filter(None, warnings)))


def _text_model_names(tensors: Tensors) -> Iterator[str]:
    for name, tensor in tensors.items():
        if name.startswith(("model.layers.", "model.norm.", EMBEDDING)):
            yield tensor.name


def _check_modules_to_save(tensors: Tensors, layout: Layout, targets: Targets) -> None:
    for module in filter(targets.is_saved_whole, layout.shapes):
        raise AdapterError(
            f"modules_to_save covers {module}, but only the embedding, the LM head and norms can be "
            "replaced. Train that module with LoRA, or merge the adapter and serve that as a model"
        )
    for norm in layout.norms.values():
        if f"{norm.module}.weight" not in tensors and targets.is_saved_whole(norm.module):
            raise AdapterError(f"modules_to_save names {norm.module}, but the file does not hold its weight")


def _check_saved_base_parameters(tensors: Tensors, layout: Layout, targets: Targets) -> None:
    """PEFT looks for a targeted module's own weight and bias under `base_layer`, and nowhere else."""
    if targets.config.target_modules is msgspec.UNSET:
        return
    for name in [name for name in tensors if ".lora_" not in name]:
        module = name.rpartition(".")[0]
        if (
            (module in layout.shapes or module in (EMBEDDING, HEAD))
            and not any(module + keys[0] in tensors for keys in (LINEAR_KEYS, EMBEDDING_KEYS))
            and targets.targets_module(targets.saved_name(module))
            and not targets.is_saved_whole(module)
        ):
            raise AdapterError(
                f"target_modules names {module}, which has no LoRA weights in the file, so PEFT would ignore "
                f"{tensors[name].name}. Make adapter_config.json and the file agree"
            )


def _pop_linear_loras(tensors: Tensors, layout: Layout, targets: Targets) -> dict[str, LoraWeights]:
    modules = {}
    for module, shape in layout.shapes.items():
        if lora := pop_lora_weights(tensors, module, shape, targets):
            if ".experts." in module and (lora.magnitude or lora.bias):
                raise AdapterError(
                    f"{module} is a routed expert, where use_dora and lora_bias cannot be served"
                )
            modules[module] = lora
    for part in layout.parts:
        if part.unfused and (
            lora := pop_lora_weights(tensors, part.unfused.module, part.unfused.shape, targets)
        ):
            if part.module in modules:
                raise AdapterError(f"{part.module} is adapted twice: whole, and as {part.unfused.module}")
            if lora.magnitude or lora.bias:
                raise AdapterError(
                    f"{part.unfused.module} is a part of {part.module}, and use_dora and lora_bias can be "
                    "served only on the whole"
                )
            modules[part.unfused.module] = lora
    return modules


def _pop_norms(tensors: Tensors, layout: Layout) -> dict[str, LazyTensor]:
    parameters = ("weight", "bias") if layout.spec.family.layer_norm else ("weight",)
    sizes = {f"{norm.module}.{name}": norm.size for norm in layout.norms.values() for name in parameters}
    return {name: saved for name, size in sizes.items() if (saved := pop_tensor(tensors, (size,), name))}


def _pop_biases(tensors: Tensors, layout: Layout) -> dict[str, LazyTensor]:
    sizes = {
        part.module: part.shape[0] for part in layout.parts if part.bias and ".experts." not in part.module
    }
    return {
        module: saved
        for module, size in sizes.items()
        if (saved := pop_tensor(tensors, (size,), f"{module}.base_layer.bias", f"{module}.bias"))
    }


def _check_it_has_an_effect(adapter: Adapter) -> None:
    if not (adapter.modules or adapter.norms or adapter.vocabulary or adapter.biases):
        raise AdapterError(
            f"it holds only tensors of {' and of '.join(adapter.skipped)}, "
            "so it would answer as the base model does"
        )
    if (loras := adapter.loras.values()) and not any(lora.scaling for lora in loras):
        field = "lora_alpha" if adapter.config.lora_alpha == 0 else "alpha_pattern"
        raise AdapterError(
            f"{field} is 0, which multiplies every LoRA update by zero. "
            "Set it in adapter_config.json to the value that was used in training"
        )
