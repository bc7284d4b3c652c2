"""Finds an adapter's changes to the embedding and the LM head among its tensors."""

from dataclasses import dataclass, replace

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.factors import LoraWeights, pop_lora_weights
from lorakeet.adapters.tensors import LazyTensor, Tensors, pop_tensor
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import EMBEDDING, HEAD
from lorakeet.models.spec import ModelSpec

MAX_ADDED_TOKENS = 1 << 17


@dataclass(frozen=True)
class VocabLayer:
    """The changes to the embedding, or to the LM head."""

    weight: LazyTensor | None = None
    """The full matrix, if the adapter saved it."""
    trainable_tokens: tuple[int, ...] = ()
    """The tokens whose rows `trainable_rows` replaces."""
    trainable_rows: LazyTensor | None = None
    lora: LoraWeights | None = None
    bias: LazyTensor | None = None


@dataclass(frozen=True)
class Vocabulary:
    size: int
    embedding: VocabLayer
    head: VocabLayer


def _saved_keys(module: str, parameter: str) -> list[str]:
    """The keys that PEFT may save a parameter under, depending on how it wrapped the layer."""
    return [f"{module}.{wrapper}{parameter}" for wrapper in ("", "base_layer.", "token_adapter.base_layer.")]


def pop_vocabulary(tensors: Tensors, spec: ModelSpec, config: LoraConfig) -> Vocabulary | None:
    saved = [
        tensors[name]
        for module in (EMBEDDING, HEAD)
        for name in _saved_keys(module, "weight")
        if name in tensors
    ]
    size = saved[0].shape[0] if saved and len(saved[0].shape) == 2 else spec.vocab_size
    if not spec.vocab_size // 2 < size <= spec.vocab_size + MAX_ADDED_TOKENS:
        raise AdapterError(
            f"{saved[0].name} has {size:,} tokens, but the base model has {spec.vocab_size:,}. "
            "Was it trainable_tokens on another model?"
        )
    embedding, head = (_pop_layer(tensors, module, size, spec, config) for module in (EMBEDDING, HEAD))
    if embedding == head == VocabLayer():
        return None
    if spec.tie_word_embeddings:
        embedding, head = _tie(embedding, head, config)
    for module, layer in (EMBEDDING, embedding), (HEAD, head):
        if size > spec.vocab_size and not (
            layer.weight and (layer.bias or module != HEAD or "head" not in spec.biased)
        ):
            raise AdapterError(
                f"the adapter adds {size - spec.vocab_size} tokens, but has no {module} for them. "
                "Save it with save_embedding_layers=True"
            )
    return Vocabulary(size, embedding, head)


def _pop_layer(tensors: Tensors, module: str, size: int, spec: ModelSpec, config: LoraConfig) -> VocabLayer:
    weight, bias = pop_tensor(tensors, (size, spec.hidden_size), *_saved_keys(module, "weight")), None
    if module == EMBEDDING:
        lora = pop_lora_weights(tensors, module, (spec.hidden_size, size), config, "lora_embedding_{}")
    else:
        lora = pop_lora_weights(tensors, module, (size, spec.hidden_size), config)
        if "head" in spec.biased:
            bias = pop_tensor(tensors, (size,), *_saved_keys(module, "bias"))
    indices = config.trainable_token_indices
    if isinstance(indices, dict):
        indices = next((listed for name, listed in indices.items() if module.endswith(name)), [])
    elif module == HEAD and not spec.tie_word_embeddings:
        indices = []
    if len(set(indices)) < len(indices) or not all(0 <= token < size for token in indices):
        raise AdapterError(f"trainable_token_indices must name each token once, from 0 to {size - 1}")
    name = f"{module}.token_adapter.trainable_tokens_delta"
    rows = pop_tensor(tensors, (len(indices), spec.hidden_size), name) if indices else None
    if indices and not rows and not (module == HEAD and spec.tie_word_embeddings):
        raise AdapterError(f"trainable_token_indices is set, but there is no {name}")
    return VocabLayer(weight, tuple(indices) if rows else (), rows, lora, bias)


def _tie(embedding: VocabLayer, head: VocabLayer, config: LoraConfig) -> tuple[VocabLayer, VocabLayer]:
    """PEFT loads a saved matrix into the tied weight, unless `modules_to_save` gave the layer a copy."""
    copied = [any(module.endswith(name) for name in config.modules_to_save) for module in (EMBEDDING, HEAD)]
    shared = next(
        (
            layer.weight
            for layer, is_copy in zip((embedding, head), copied, strict=True)
            if layer.weight and not is_copy
        ),
        None,
    )
    if not (head.trainable_tokens or copied[1]):
        head = replace(
            head, trainable_tokens=embedding.trainable_tokens, trainable_rows=embedding.trainable_rows
        )
    return replace(embedding, weight=embedding.weight or shared), replace(head, weight=head.weight or shared)
