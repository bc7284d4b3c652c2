"""Reads a transformers config as its model's code does, and refuses the values that cannot be served."""

from typing import Any

from transformers import PreTrainedConfig

from lorakeet.common.errors import ModelError
from lorakeet.models.families import Family

_POSITIVE = (
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"),
    *("routed_scaling_factor", "swiglu_alpha", "swiglu_limit", "max_position_embeddings"),
)
"""A 0 in these would be taken for a missing value, and replaced by a default."""


class DeclaredFields:
    """Reads only the fields that the config's class declares, as transformers' model code does.

    A config object also keeps unknown keys of its file, which have no effect on the model.
    """

    def __init__(self, config: PreTrainedConfig, family: Family) -> None:
        self.config, self.family = config, family

    def __call__(self, *names: str, default: Any = None) -> Any:
        for name in names:
            if name in self.family.fixed:
                return self.family.fixed[name] or default
            if self.declares(name):
                return getattr(self.config, name) or default
        return default

    def declares(self, name: str) -> bool:
        return hasattr(type(self.config), name)

    def refuse_unhandled(self) -> None:
        config, family = self.config, self.family
        if varying := set(config.per_layer_attributes or ()) - set(family.per_layer_fields):
            raise ModelError(f"the model's per_layer_config sets {min(varying)}, which is not supported")
        if unknown := set(self("layer_types", default=())) - set(family.layer_types):
            raise ModelError(
                f"the model has layers of type {min(unknown)!r}. "
                f"In {config.model_type}, these are supported: {', '.join(family.layer_types)}"
            )
        for name, values in family.required.items():
            if self(name) not in [value or None for value in values]:
                supported = " or ".join(map(repr, values))
                raise ModelError(f"the model has {name}={self(name)!r}, and only {supported} is supported")
        if not getattr(config, "is_causal", True):
            raise ModelError("the model has is_causal=False, and only causal attention is supported")
        for name in _POSITIVE:
            if self.declares(name) and not self(name, default=0) > 0:
                raise ModelError(f"the model has {name}={getattr(config, name)!r}, which must be positive")
