"""What an adapter's file says of the embedding and of the head."""

from dataclasses import dataclass, replace

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.factors import LoraWeights, take_lora_weights
from lorakeet.adapters.tensors import LazyTensor, Tensors, take
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import EMBEDDING, HEAD
from lorakeet.models.spec import ModelSpec

MAX_ADDED_TOKENS = 1 << 17


@dataclass(frozen=True)
class Table:
    whole: LazyTensor | None = None
    trained: tuple[int, ...] = ()
    """The tokens whose rows `trained_rows` replaces."""
    trained_rows: LazyTensor | None = None
    factors: LoraWeights | None = None
    bias: LazyTensor | None = None


@dataclass(frozen=True)
class Vocabulary:
    size: int
    embedding: Table
    head: Table


def _spellings(module: str, parameter: str) -> list[str]:
    """PEFT saves a table under whatever it has wrapped it in."""
    return [f"{module}.{wrapper}{parameter}" for wrapper in ("", "base_layer.", "token_adapter.base_layer.")]


def take_vocabulary(tensors: Tensors, spec: ModelSpec, config: LoraConfig) -> Vocabulary | None:
    saved = [
        tensors[name]
        for module in (EMBEDDING, HEAD)
        for name in _spellings(module, "weight")
        if name in tensors
    ]
    size = saved[0].shape[0] if saved and len(saved[0].shape) == 2 else spec.vocab_size
    if not spec.vocab_size // 2 < size <= spec.vocab_size + MAX_ADDED_TOKENS:
        raise AdapterError(
            f"{saved[0].name} has {size:,} tokens, but the base model has {spec.vocab_size:,}. "
            "Was it trained on another model?"
        )
    embedding, head = (_take_table(tensors, module, size, spec, config) for module in (EMBEDDING, HEAD))
    if embedding == head == Table():
        return None
    if spec.tie_word_embeddings:
        embedding, head = _tie(embedding, head, config)
    for module, table in (EMBEDDING, embedding), (HEAD, head):
        if size > spec.vocab_size and not (
            table.whole and (table.bias or module != HEAD or "head" not in spec.biased)
        ):
            raise AdapterError(
                f"the adapter adds {size - spec.vocab_size} tokens, but has no {module} for them. "
                "Save it with save_embedding_layers=True"
            )
    return Vocabulary(size, embedding, head)


def _take_table(tensors: Tensors, module: str, size: int, spec: ModelSpec, config: LoraConfig) -> Table:
    whole, bias = take(tensors, (size, spec.hidden_size), *_spellings(module, "weight")), None
    if module == EMBEDDING:
        factors = take_lora_weights(tensors, module, (spec.hidden_size, size), config, "lora_embedding_{}")
    else:
        factors = take_lora_weights(tensors, module, (size, spec.hidden_size), config)
        if "head" in spec.biased:
            bias = take(tensors, (size,), *_spellings(module, "bias"))
    indices = config.trainable_token_indices
    if isinstance(indices, dict):
        indices = next((listed for name, listed in indices.items() if module.endswith(name)), [])
    elif module == HEAD and not spec.tie_word_embeddings:
        indices = []
    if len(set(indices)) < len(indices) or not all(0 <= token < size for token in indices):
        raise AdapterError(f"trainable_token_indices must name each token once, from 0 to {size - 1}")
    name = f"{module}.token_adapter.trainable_tokens_delta"
    rows = take(tensors, (len(indices), spec.hidden_size), name) if indices else None
    if indices and not rows and not (module == HEAD and spec.tie_word_embeddings):
        raise AdapterError(f"trainable_token_indices is set, but there is no {name}")
    return Table(whole, tuple(indices) if rows else (), rows, factors, bias)


def _tie(embedding: Table, head: Table, config: LoraConfig) -> tuple[Table, Table]:
    """PEFT loads a table into the weight that both share, unless `modules_to_save` gave it a copy."""
    copied = [any(module.endswith(name) for name in config.modules_to_save) for module in (EMBEDDING, HEAD)]
    shared = next(
        (
            table.whole
            for table, own in zip((embedding, head), copied, strict=True)
            if table.whole and not own
        ),
        None,
    )
    if not (head.trained or copied[1]):
        head = replace(head, trained=embedding.trained, trained_rows=embedding.trained_rows)
    return replace(embedding, whole=embedding.whole or shared), replace(head, whole=head.whole or shared)
