"""`adapter_config.json`: what it says about the arithmetic, and whether we can do that arithmetic."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from lorakeet.common.errors import AdapterError

MAX_CONFIG_BYTES = 16 << 20

# What the tensors in the file tell better, or what matters only in training.
_HARMLESS = frozenset(
    """
    auto_mapping base_model_name_or_path revision task_type inference_mode peft_version peft_type
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save lora_dropout
    fan_in_fan_out megatron_config megatron_core qalora_group_size runtime_config ensure_weight_tying
    init_lora_weights bias loftq_config eva_config corda_config lora_ga_config astra_config
    """.split()  # noqa: SIM905
)
_INITIALISATIONS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")


class LoraConfig(msgspec.Struct, frozen=True):
    r: Annotated[int, msgspec.Meta(gt=0)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Annotated[int, msgspec.Meta(gt=0)]] = {}
    alpha_pattern: dict[str, float] = {}

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _first_match(patterns: dict[str, Any], module: str, default: float) -> float:
    try:
        return next(
            (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default
        )
    except re.error as error:
        raise AdapterError(f"adapter_config.json has a pattern that is not valid: {error}") from error


def read_config(folder: Path) -> LoraConfig:
    path = folder / "adapter_config.json"
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise AdapterError(f"adapter_config.json is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        fields = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        fields = {key: value for key, value in fields.items() if value is not None}
        _refuse_other_arithmetic(fields)
        return msgspec.convert(fields, LoraConfig, strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise AdapterError(f"adapter_config.json cannot be read: {error}") from error


def _refuse_other_arithmetic(fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise AdapterError(f"peft_type is {kind!r}, but only 'LORA' adapters can be served")
    if (bias := fields.get("bias", "none")) != "none":
        raise AdapterError(f"bias is {bias!r}, which changes the base model's biases. Only 'none' is served")
    if (start := fields.get("init_lora_weights")) not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights is {start!r}, so the adapter may assume changed base weights. Convert it to "
            "plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    # A field that we do not know may be a variant newer than this code, so it must be switched off.
    for key, value in fields.items():
        if value and key not in _HARMLESS and key not in LoraConfig.__struct_fields__:
            raise AdapterError(f"adapter_config.json sets {key}, a variant of LoRA that cannot be served")
