"""Applies the module names and patterns of an adapter's config to a base model, by PEFT's rules."""

import math
from collections.abc import Iterable

import msgspec

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.names import TEXT_MODEL_PREFIXES, NameSet, spellings, strip_wrappers_in_config
from lorakeet.adapters.patterns import PatternDict, RegexMatcher
from lorakeet.common.errors import AdapterError
from lorakeet.models.layout import EMBEDDING, HEAD, Layout

_VOCAB_LAYERS = ("embed_tokens", "lm_head")
_FUSED_GATE_UP = r".*\.gate_up_proj"
_ANY_LAYER_LIST = r"[^.]*"
"""With no `layers_pattern`, PEFT takes the first number in a name for the index of its layer."""


class Targets:
    """Says what the config does to each module.

    PEFT matches a config against the names that modules have in the running model. An adapter's keys record
    those names, so a `saved_name` here is a module's name as the keys spell it.
    """

    def __init__(self, config: LoraConfig, layout: Layout, saved_names: Iterable[str]) -> None:
        self.config, family = config, layout.spec.family
        self._matcher = RegexMatcher(len(layout.shapes))
        self._ranks = PatternDict("rank_pattern", config.rank_pattern, self._matcher)
        self._alphas = PatternDict("alpha_pattern", _alpha_pattern(config), self._matcher)
        self._parameters = NameSet(config.target_parameters)
        self._saved = NameSet(config.modules_to_save)
        self._excluded = _names_or_regex(config.exclude_modules)
        targets = config.target_modules
        if targets is msgspec.UNSET:
            targets = ".*"
        self._targets = _names_or_regex(list(family.default_lora_targets) if targets is None else targets)
        layers, lists = config.layers_to_transform, config.layers_pattern
        self._layers = frozenset([layers] if isinstance(layers, int) else layers)
        self._layer_lists = [lists] if lists and isinstance(lists, str) else list(lists)
        self._text_prefix = next(
            (prefix for name in saved_names for prefix in TEXT_MODEL_PREFIXES if name.startswith(prefix)),
            family.text_prefix,
        )
        tying = config.ensure_weight_tying and layout.spec.tie_word_embeddings
        self.ties_saved_layers = tying and not self._saved.last_words.isdisjoint(_VOCAB_LAYERS)
        """The embedding and the LM head share one saved copy, though the config may name only one."""
        self.ties_lora = (
            tying
            and not (self.ties_saved_layers or config.saved_before(0, 19))
            and self._names_a_vocab_layer()
        )
        """They share one LoRA, though the config may name only one. PEFT does this from 0.19."""

    def saved_name(self, module: str) -> str:
        """How this adapter spells a module of the base model, given by its canonical name."""
        if module == HEAD:
            return f"language_model.{HEAD}" if self._text_prefix.startswith("language_model") else HEAD
        return self._text_prefix + module.removeprefix("model.")

    def is_saved_whole(self, module: str) -> bool:
        """Whether `modules_to_save` covers a module, given by its canonical name."""
        return any(map(self._saved.matches_it_or_a_parent, spellings(self.saved_name(module))))

    def has_own_copy(self, module: str) -> bool:
        """Whether the trainer gave the embedding or the LM head a copy of its weight, which unties them."""
        return self.is_saved_whole(module) or any(self._wraps(entry, module) for entry in self._saved.entries)

    def trainable_tokens(self, module: str) -> list[int] | None:
        """The entry of `trainable_token_indices` for the embedding or the LM head, if it has one."""
        indices = self.config.trainable_token_indices
        if not isinstance(indices, dict):
            return None if module == HEAD else indices
        matching = [tokens for key, tokens in indices.items() if self._wraps(key, module)]
        if any(tokens != matching[0] for tokens in matching):
            raise AdapterError(f"trainable_token_indices names {module} twice, with different tokens")
        return matching[0] if matching else None

    def targets_parameter(self, saved_name: str) -> bool:
        return bool(self._parameters.entries) and any(map(self._parameters.matches, spellings(saved_name)))

    def targets_module(self, saved_name: str) -> bool:
        return self._why_not_targeted(saved_name) is None

    def why_ignored(self, saved_name: str) -> str | None:
        """Why PEFT would not load a LoRA for this module, or None if it would."""
        if self.targets_parameter(f"{saved_name}.weight") or (
            self.ties_lora and saved_name.endswith(_VOCAB_LAYERS)
        ):
            return None
        return self._why_not_targeted(saved_name)

    def module_scaling(self, saved_name: str, rank: int) -> float:
        """Patterns match the parameter's name if `target_parameters` names it, and otherwise the module's."""
        if self.targets_parameter(parameter := f"{saved_name}.weight"):
            return self.scaling(parameter, rank)
        is_tied_head = self.ties_lora and saved_name.endswith(HEAD)
        if is_tied_head and rank == self._ranks.get(self.saved_name(EMBEDDING), self.config.r):
            # It has the embedding's factors, but PEFT scales them by the head's own r.
            rank = self._ranks.get(saved_name, self.config.r)
        return self.scaling(saved_name, rank)

    def scaling(self, saved_name: str, rank: int) -> float:
        """Of the module or the parameter with this name, whose saved factors have this rank."""
        config, names = self.config, spellings(saved_name)
        alphas = {
            self._alphas.get(name, config.lora_alpha)
            for name in names
            if self._ranks.get(name, config.r) == rank
        }
        if not alphas:
            raise AdapterError(
                f"{saved_name} has rank {rank} in the file, "
                f"but adapter_config.json gives it r={self._ranks.get(saved_name, config.r)}"
            )
        if len(alphas) > 1:
            raise AdapterError(
                f"transformers has renamed {saved_name} to {names[1]}, and alpha_pattern gives the two names "
                "different values. Write its keys so that they match both"
            )
        alpha = alphas.pop()
        scaling = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        if not abs(scaling) < 1e30:
            raise AdapterError(f"adapter_config.json gives {saved_name} a lora_alpha of {alpha}")
        return scaling

    def _wraps(self, entry: str, module: str) -> bool:
        """Whether an entry of `modules_to_save` or of `trainable_token_indices` names a module.

        Before 0.22, PEFT matched inside a word too: `model.embed_tokens` named Gemma 3's
        `language_model.embed_tokens`.
        """
        config, entry = self.config, strip_wrappers_in_config(entry)
        boundary = "" if config.saved_before(0, 22) or not config.peft_version else "."
        return any(f".{name}".endswith(boundary + entry) for name in spellings(self.saved_name(module)))

    def _why_not_targeted(self, saved_name: str) -> str | None:
        names, targets = spellings(saved_name), self._targets
        if self._excluded and all(self._matches("exclude_modules", self._excluded, name) for name in names):
            return "exclude_modules names it"
        if isinstance(targets, str) and targets.lower() == "all-linear":
            return "'all-linear' does not include it" if saved_name.endswith(_VOCAB_LAYERS) else None
        for name in names:
            if self._matches("target_modules", targets, name):
                break
        else:
            return "target_modules does not name it"
        # A module that is listed by its full name is targeted in any layer.
        by_layer = self._layers and isinstance(targets, NameSet) and targets.entries.isdisjoint(names)
        if by_layer and self._layers.isdisjoint(map(self._layer_index, names)):
            return "layers_to_transform and layers_pattern leave it out"
        return None

    def _matches(self, field: str, names_or_regex: NameSet | str, name: str) -> bool:
        if isinstance(names_or_regex, NameSet):
            return names_or_regex.matches(name)
        return bool(self._matcher.match(field, names_or_regex, name))

    def _layer_index(self, name: str) -> int | None:
        for pattern in self._layer_lists or [_ANY_LAYER_LIST]:
            found = self._matcher.match("layers_pattern", pattern, name, r"(?:^|.*?\.){}\.(?P<index>\d+)\..*")
            if found and found["index"]:
                return int(found["index"])
        return None

    def _names_a_vocab_layer(self) -> bool:
        if isinstance(self._targets, NameSet):
            return not self._targets.last_words.isdisjoint(_VOCAB_LAYERS)
        return any(self._matches("target_modules", self._targets, name) for name in _VOCAB_LAYERS)


def _alpha_pattern(config: LoraConfig) -> dict[str, float]:
    """Where gate_proj and up_proj are targets, PEFT gives fused experts twice the rank and twice the alpha.

    It saves both as patterns, but derives them again when it loads, so they follow an edited `lora_alpha`.
    """
    targets = NameSet(config.target_modules if isinstance(config.target_modules, list) else ())
    if _FUSED_GATE_UP in config.rank_pattern and {"gate_proj", "up_proj"} <= targets.last_words:
        return config.alpha_pattern | {_FUSED_GATE_UP: 2 * config.lora_alpha}
    return config.alpha_pattern


def _names_or_regex(value: list[str] | str) -> NameSet | str:
    """No names become the empty regex, which is false and matches no module."""
    return value if isinstance(value, str) else NameSet(value) if value else ""
