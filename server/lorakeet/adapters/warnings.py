"""Reasons why an adapter that is served may not answer as its author expects.

Each is a whole sentence, as it appears in logs, in `adapter check` and in a LoRAAdapter's status.
"""

from collections.abc import Collection, Iterable

import msgspec

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.experts import LAYOUT_FIELD
from lorakeet.adapters.factors import LoraWeights
from lorakeet.models.families import Family

_TRAINERS_NOTES = ("unsloth", LAYOUT_FIELD, "lora_dtype", "lorap_")
"""Prefixes of config fields that Unsloth and ms-swift add, and whose effect is known."""
_FIELDS_SHOWN = 5


def unknown_fields_warning(config: LoraConfig) -> str | None:
    unknown = [
        key for key, value in config.other_fields.items() if value and not key.startswith(_TRAINERS_NOTES)
    ]
    if not unknown:
        return None
    names = ", ".join(f"{key!r:.60}" for key in unknown[:_FIELDS_SHOWN])
    if len(unknown) > _FIELDS_SHOWN:
        names += f" and {len(unknown) - _FIELDS_SHOWN} more"
    return f"The adapter's config sets fields that this server does not know, and ignores: {names}."


def untrained_warning(loras: Collection[LoraWeights]) -> str | None:
    """For a trained adapter this reads two rows from the file."""
    if loras and all(lora.lora_b.is_zero() or lora.lora_a.is_zero() for lora in loras):
        return "The adapter's LoRA changes nothing: lora_B or lora_A is zero everywhere, as before training."
    return None


def undeclared_targets_warning(config: LoraConfig, modules: Iterable[str], family: Family) -> str | None:
    if config.target_modules is not msgspec.UNSET or config.target_parameters:
        return None
    if all(module.rpartition(".")[2] in family.default_lora_targets for module in modules):
        return None
    return (
        "The adapter's config has no target_modules, so every tensor in its file is applied. PEFT would "
        "apply only those of its default targets: list the modules to get the same answer from both."
    )
