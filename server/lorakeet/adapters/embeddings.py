"""Finds an adapter's changes to the embedding and the LM head among its tensors."""

from dataclasses import dataclass, replace

import torch

from lorakeet.adapters.factors import EMBEDDING_KEYS, LINEAR_KEYS, LoraWeights, pop_lora_weights
from lorakeet.adapters.score_head import pop_score_head
from lorakeet.adapters.targets import Targets
from lorakeet.adapters.tensors import LazyTensor, Tensors, pop_tensor
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import EMBEDDING, HEAD
from lorakeet.models.spec import ModelSpec

MAX_ADDED_TOKENS = 1 << 17
_ROWS_COMPARED = 16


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
    score: LazyTensor | None = None
    """A classification head, which takes the LM head's place."""


def _saved_keys(module: str, parameter: str) -> list[str]:
    """The keys that PEFT may save a parameter under, depending on how it wrapped the layer."""
    return [f"{module}.{wrapper}{parameter}" for wrapper in ("", "base_layer.", "token_adapter.base_layer.")]


def pop_vocabulary(tensors: Tensors, spec: ModelSpec, targets: Targets) -> Vocabulary | None:
    size = _vocab_size(tensors, spec)
    if score := pop_score_head(tensors, spec, targets.config):
        embedding = _pop_layer(tensors, EMBEDDING, size, spec, targets)
        if not embedding.weight and targets.is_saved_whole(EMBEDDING):
            raise _unsaved_weight_error(EMBEDDING)
        return Vocabulary(size, embedding, VocabLayer(), score)
    embedding, head = (_pop_layer(tensors, module, size, spec, targets) for module in (EMBEDDING, HEAD))
    if targets.ties_saved_layers:
        weight = head.weight or embedding.weight
        embedding, head = replace(embedding, weight=weight), replace(head, weight=weight)
    for module, layer in (EMBEDDING, embedding), (HEAD, head):
        if not layer.weight and targets.is_saved_whole(module):
            raise _unsaved_weight_error(module)
    if targets.ties_lora and bool(embedding.lora) != bool(head.lora):
        raise AdapterError(
            f"ensure_weight_tying is set, but the file has LoRA weights for only one of {EMBEDDING} and "
            f"{HEAD}. If only that one was trained, set ensure_weight_tying to false"
        )
    if embedding == head == VocabLayer():
        return None
    if spec.tie_word_embeddings:
        embedding, head = _tie(embedding, head, targets)
    for module, layer in (EMBEDDING, embedding), (HEAD, head):
        needs_bias = module == HEAD and "head" in spec.biased
        if size > spec.vocab_size and (not layer.weight or (needs_bias and not layer.bias)):
            raise _missing_rows_error(module, added=size - spec.vocab_size)
    return Vocabulary(size, embedding, head)


def _vocab_size(tensors: Tensors, spec: ModelSpec) -> int:
    keys = [*_saved_keys(EMBEDDING, "weight"), *_saved_keys(HEAD, "weight")]
    saved = next((tensors[key] for key in keys if key in tensors), None)
    if saved is None:
        _refuse_lora_of_a_resized_layer(tensors, spec)
    if saved is None or len(saved.shape) != 2:
        return spec.vocab_size
    if spec.per_layer_input_size and saved.shape[0] > spec.vocab_size:
        raise AdapterError(
            f"{saved.name} adds tokens, which cannot be served on a model with per-layer embeddings. "
            "Merge the adapter and serve that as a model"
        )
    if not spec.vocab_size // 2 < saved.shape[0] <= spec.vocab_size + MAX_ADDED_TOKENS:
        raise AdapterError(
            f"{saved.name} has {saved.shape[0]:,} tokens, but the base model has {spec.vocab_size:,}. "
            f"An adapter may add up to {MAX_ADDED_TOKENS:,}, or remove less than half"
        )
    return saved.shape[0]


def _refuse_lora_of_a_resized_layer(tensors: Tensors, spec: ModelSpec) -> None:
    for module, (a_key, b_key) in (EMBEDDING, EMBEDDING_KEYS), (HEAD, LINEAR_KEYS):
        lora_a, lora_b = tensors.get(module + a_key), tensors.get(module + b_key)
        if lora_a and lora_b and len(lora_a.shape) == len(lora_b.shape) == 2:
            inputs, outputs = lora_a.shape[1], lora_b.shape[0]
            tokens, hidden_size = (inputs, outputs) if module == EMBEDDING else (outputs, inputs)
            if hidden_size == spec.hidden_size and tokens > spec.vocab_size:
                raise _missing_rows_error(module, added=tokens - spec.vocab_size)


def _unsaved_weight_error(module: str) -> AdapterError:
    return AdapterError(f"modules_to_save names {module}, but the file does not hold its weight")


def _missing_rows_error(module: str, *, added: int) -> AdapterError:
    return AdapterError(
        f"the adapter adds {added} tokens, but has no {module} for them. "
        "Save it with save_embedding_layers=True"
    )


def _pop_layer(tensors: Tensors, module: str, size: int, spec: ModelSpec, targets: Targets) -> VocabLayer:
    shape = size, spec.hidden_size
    weight, bias = pop_tensor(tensors, shape, *_saved_keys(module, "weight")), None
    if module == HEAD:
        lora = pop_lora_weights(tensors, module, shape, targets)
        if "head" in spec.biased:
            bias = pop_tensor(tensors, (size,), *_saved_keys(module, "bias"))
    elif targets.targets_parameter(f"{targets.saved_name(module)}.weight"):
        # As a parameter, PEFT adapts the embedding like a linear layer's weight.
        if lora := pop_lora_weights(tensors, module, shape, targets):
            lora = LoraWeights(lora.lora_b.transposed(), lora.lora_a.transposed(), lora.scaling)
    else:
        lora = pop_lora_weights(tensors, module, shape[::-1], targets, EMBEDDING_KEYS)
    tokens = targets.trainable_tokens(module) or []
    if len(set(tokens)) < len(tokens) or not all(0 <= token < size for token in tokens):
        raise AdapterError(f"trainable_token_indices must name each token once, from 0 to {size - 1}")
    name = f"{module}.token_adapter.trainable_tokens_delta"
    tied_head = module == HEAD and spec.tie_word_embeddings
    if tied_head and not tokens and name in tensors:
        # Some versions of PEFT save the rows that a tied head shares with the embedding under both names.
        tokens = targets.trainable_tokens(EMBEDDING) or []
    rows = pop_tensor(tensors, (len(tokens), spec.hidden_size), name) if tokens else None
    if tokens and not rows and not (tied_head and tokens == targets.trainable_tokens(EMBEDDING)):
        raise AdapterError(f"trainable_token_indices is set, but there is no {name}")
    return VocabLayer(weight, tuple(tokens) if rows else (), rows, lora, bias)


def _tie(embedding: VocabLayer, head: VocabLayer, targets: Targets) -> tuple[VocabLayer, VocabLayer]:
    """PEFT loads a saved matrix into the tied weight, unless `modules_to_save` gave the layer a copy."""
    head_is_copy = targets.has_own_copy(HEAD)
    tied_embedding = None if targets.has_own_copy(EMBEDDING) else embedding.weight
    tied_head = None if head_is_copy else head.weight
    if tied_embedding and tied_head:
        _check_saved_alike(tied_embedding, tied_head)
        embedding = replace(embedding, weight=tied_head)  # PEFT loads the head's last.
    shared = tied_head or tied_embedding
    if not (head.trainable_tokens or head_is_copy):
        head = replace(
            head, trainable_tokens=embedding.trainable_tokens, trainable_rows=embedding.trainable_rows
        )
    return replace(embedding, weight=embedding.weight or shared), replace(head, weight=head.weight or shared)


def _check_saved_alike(embedding: LazyTensor, head: LazyTensor) -> None:
    """Compares only the first and the last rows, since the matrices take gigabytes."""
    size = embedding.shape[0]
    for rows in range(size)[:_ROWS_COMPARED], range(size)[-_ROWS_COMPARED:]:
        if not torch.allclose(
            embedding.rows(rows).load().float(), head.rows(rows).load().float(), rtol=0.01, equal_nan=True
        ):
            raise AdapterError(
                f"{embedding.name} and {head.name} differ, but the base model ties them, so PEFT would use "
                "only the second. If both were trained, list both in modules_to_save"
            )
