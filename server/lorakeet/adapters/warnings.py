"""Reasons why an adapter that is served may not answer as its author expects.

Each is a whole sentence, as it appears in logs, in `adapter check` and in a LoRAAdapter's status.
"""

import re
from collections.abc import Collection
from pathlib import Path

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.experts import LAYOUT_FIELD
from lorakeet.adapters.factors import LoraWeights
from lorakeet.adapters.tensors import LazyTensor

_QUANTIZED = re.compile("bnb|[48][-_]?bit|gptq|awq|gguf|int[48]|fp8|nf4", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@\S+)?/?")
_HUB_CACHE_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)")
_TRAINERS_NOTES = ("unsloth", LAYOUT_FIELD, "lora_dtype", "lorap_")
"""Prefixes of config fields that Unsloth and ms-swift add, and whose effect is known."""
_FIELDS_SHOWN = 5


def base_model_warning(config: LoraConfig, *, base_name: str, base_folder: Path | None) -> str | None:
    """`base_model_name_or_path` is often a mirror or a local path, so it is never a reason to refuse."""
    declared = config.base_model_name_or_path.strip()
    if not declared or Path(declared) == base_folder:
        return None
    declared_name, served_name = _hub_name(declared), _hub_name(base_name or str(base_folder or ""))
    if declared_name and served_name:
        if declared_name == served_name:
            return None
    elif declared_name and base_folder and declared_name.rpartition("/")[2] == base_folder.name.lower():
        return None
    subject = f"The adapter names {declared!r:.200} as its base"
    if _QUANTIZED.search(declared) and not _QUANTIZED.search(base_name):
        served = f", and this model is {base_name!r}" if base_name else ""
        return f"{subject}, which looks quantized{served}, so its answers may differ."
    if not declared_name:
        return f"{subject}. That is a path, so only the shapes can be checked against this model."
    if not served_name:
        return f"{subject}. This model's name on the hub is not known, so only the shapes can be checked."
    return f"{subject}, but this model is {base_name or served_name!r}, so its answers may be wrong."


def _hub_name(name_or_path: str) -> str | None:
    if cached := _HUB_CACHE_FOLDER.search(name_or_path):
        return f"{cached[1]}/{cached[2]}".lower()
    found = _HUB_NAME.fullmatch(name_or_path)
    return found[1].lower() if found else None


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
    if loras and all(_is_zero(lora.lora_b) or _is_zero(lora.lora_a) for lora in loras):
        return "The adapter's LoRA changes nothing: lora_B or lora_A is zero everywhere, as before training."
    return None


def _is_zero(matrix: LazyTensor) -> bool:
    return not (matrix.rows(range(1)).load().any() or matrix.load().any())
