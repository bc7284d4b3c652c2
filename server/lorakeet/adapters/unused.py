"""Tensors that no module of the base model uses: which may be skipped, and why any other is refused."""

import re
from collections import Counter

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.tensors import Tensors
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import EMBEDDING, HEAD, Layout

_TRAINING_STATE = {
    "v_head": "the value head, which only training uses",
    "lora_velora_embed": "VeLoRA's state, which only training uses",
    "lora_monteclora_sampler": "MonteCLoRA's samplers, which only training uses",
}
"""By a word of the key."""
_UNDECLARED = {
    "lora_magnitude_vector": "use_dora",
    "lora_B.bias": "lora_bias",
    "trainable_tokens_delta": "trainable_token_indices",
}
"""By a part of the key, the field that would declare it."""
_AFTER_MODULE = re.compile(r"(\.base_layer)*\.(lora_\w+|token_adapter|weight|bias)(\..*)?$")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def pop_skipped(tensors: Tensors, layout: Layout) -> Counter[str]:
    """Removes the tensors that generating text never uses. Returns how many there were of each kind."""
    kinds = _TRAINING_STATE | {
        module: f"{module}, which text never runs" for module in layout.spec.family.non_text_modules
    }
    skipped: Counter[str] = Counter()
    for name in list(tensors):
        kind = next((kinds[word] for word in name.split(".") if word in kinds), None)
        if _AFTER_MODULE.sub("", name) in layout.spec.idle_modules:
            kind = "keys and values in layers that reuse an earlier layer's"
        if kind:
            del tensors[name]
            skipped[kind] += 1
    return skipped


def unused_tensor_error(tensors: Tensors, layout: Layout, config: LoraConfig) -> AdapterError:
    name = min(tensors, key=lambda name: ("lora_A" not in name, name))
    others = f" (and {len(tensors) - 1} more tensors)" if len(tensors) > 1 else ""
    cause = _cause(name, dimensions=len(tensors[name].shape), layout=layout, config=config)
    return AdapterError(f"{tensors[name].name}{others} cannot be served: {cause}")


def _cause(name: str, *, dimensions: int, layout: Layout, config: LoraConfig) -> str:
    spec, module = layout.spec, _AFTER_MODULE.sub("", name)
    is_adaptable = module in layout.shapes or module in (EMBEDDING, HEAD)
    if name.endswith((".lora_a", ".lora_b")):
        return "that is how MLX names its factors. Convert the adapter to PEFT's format"
    if "unembed_tokens" in name or (".experts." in name and ".lora_" in name and dimensions == 3):
        return "that is Tinker's own format. Convert it with tinker_cookbook.weights.build_lora_adapter"
    if module.partition(".")[0] in ("classifier", "qa_outputs"):
        return "of the heads for other tasks, only `score`, which classifies a sequence, is served"
    if (layer := _LAYER.match(name)) and int(layer[1]) >= spec.num_layers:
        return f"the base model has only {spec.num_layers} layers" + config.base_model_hint()
    if f"model.{module}" in layout.shapes or f"model.{module}" == EMBEDDING:
        return "its name lacks 'model.', so it was trained on the model without its LM head (AutoModel)"
    if not is_adaptable:
        kind = spec.config.model_type
        return f"the base model ({kind}) has no module {module} to adapt" + config.base_model_hint()
    for part, field in _UNDECLARED.items():
        if part in name:
            return f"adapter_config.json has no {field} for it"
    if module == EMBEDDING and ".lora_A." in name:
        return "it is named like a linear layer's factor, but an embedding's is lora_embedding_A"
    if ".lora_" in name:
        return "plain LoRA and DoRA have no such tensor"
    if name.endswith(".bias"):
        return f"the base model's {module} has no bias"
    return (
        "it replaces a whole weight, which is served only for the embedding, the LM head and norms. "
        "Save the adapter alone, with PEFT's save_pretrained"
    )
