"""The names that one module goes by, in an adapter's keys and in its config."""

import re
from collections.abc import Iterable

_TORCH_WRAPPERS = "(?:_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)"
"""torch.compile, FSDP and activation checkpointing each add one of these to the path of what they wrap."""

_WRAPPER_IN_KEY = re.compile(rf"\.{_TORCH_WRAPPERS}(?=\.)")
_WRAPPER_IN_CONFIG = re.compile(rf"\b{_TORCH_WRAPPERS}\\?\.")
_PREFIXES = re.compile(rf"(?:(?:base_model\.model|module|pretrained_model|{_TORCH_WRAPPERS})\.)*")
"""`module` is DistributedDataParallel's, and `pretrained_model` that of TRL's model with a value head.
`base_model.model` is repeated if PEFT wrapped a model twice."""
_ADAPTER_NAME = re.compile(
    r"(\.(?:lora_(?:A|B|embedding_A|embedding_B|magnitude_vector)|trainable_tokens_delta|modules_to_save))"
    r"\.(?!(?:weight|bias)$|base_layer\.|lora_)[^.]+"
)
"""A raw `state_dict()` has the adapter's name, usually `default`, after each of these."""

TEXT_MODEL_PREFIXES = ("model.language_model.", "language_model.model.", "model.")
"""What precedes `layers` in a multimodal model, in one before transformers 4.52, and in a text model."""


def strip_wrappers(key: str) -> str:
    """A tensor's key as it would be with no wrapper around the model, and without the adapter's name."""
    if "._" in key:
        key = _WRAPPER_IN_KEY.sub("", key)
    key = key.removeprefix("base_model.model.")
    if not key.startswith("model."):
        key = _PREFIXES.sub("", key, count=1)
    return key if key.endswith(("lora_A.weight", "lora_B.weight")) else _ADAPTER_NAME.sub(r"\1", key)


def strip_wrappers_in_config(name_or_regex: str) -> str:
    """PEFT expands `all-linear` to the module names that it sees, which include any wrappers'."""
    return _WRAPPER_IN_CONFIG.sub("", name_or_regex)


def spellings(saved_name: str) -> tuple[str, ...]:
    """The names that PEFT matches a config against: the trainer's, and today's if transformers renamed it."""
    if saved_name.startswith("language_model.model."):
        return saved_name, "model.language_model." + saved_name.removeprefix("language_model.model.")
    if saved_name.startswith("language_model."):
        return saved_name, saved_name.removeprefix("language_model.")
    if ".block_sparse_moe." in saved_name:
        return saved_name, saved_name.replace(".block_sparse_moe.", ".mlp.")
    return (saved_name,)


class NameSet:
    """A list of module names in a config. As in PEFT, an entry matches whole words at the end of a name."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = frozenset(map(strip_wrappers_in_config, entries))
        self.last_words = frozenset(entry.rpartition(".")[2] for entry in self.entries)

    def matches(self, name: str) -> bool:
        last_word = name.rpartition(".")[2]
        if last_word not in self.last_words:
            return False
        return last_word in self.entries or not self.entries.isdisjoint(suffixes(name))

    def matches_it_or_a_parent(self, name: str) -> bool:
        words = name.split(".")
        return any(
            word in self.last_words and self.matches(".".join(words[:end]))
            for end, word in enumerate(words, 1)
        )


def suffixes(name: str) -> list[str]:
    """`a.b.c`, `b.c` and `c`."""
    words = name.split(".")
    return [".".join(words[start:]) for start in range(len(words))]
