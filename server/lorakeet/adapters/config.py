"""`adapter_config.json`: the fields that affect an adapter's output, and the variants that are refused."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from lorakeet.adapters.patterns import Patterns
from lorakeet.common.errors import AdapterError

MAX_CONFIG_BYTES = 16 << 20

# Fields that matter only in training, or whose effect the saved tensors already show.
_HARMLESS = frozenset(
    """
    auto_mapping revision task_type inference_mode peft_version peft_type target_modules target_parameters
    exclude_modules layers_to_transform layers_pattern lora_dropout fan_in_fan_out megatron_config
    megatron_core qalora_group_size runtime_config ensure_weight_tying init_lora_weights bias loftq_config
    eva_config corda_config lora_ga_config astra_config
    """.split()  # noqa: SIM905
)
_INITIALISATIONS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

_QUANTIZED = re.compile("bnb|[48][-_]?bit|gptq|awq|gguf|int[48]|fp8|nf4", re.IGNORECASE)

Rank = Annotated[int, msgspec.Meta(gt=0)]


class LoraConfig(msgspec.Struct, dict=True):
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    base_model_name_or_path: str = ""

    def __post_init__(self) -> None:
        self._ranks, self._alphas = Patterns(self.rank_pattern), Patterns(self.alpha_pattern)

    def rank_and_scaling(self, module: str) -> tuple[int, float]:
        rank, alpha = self._ranks.get(module, self.r), self._alphas.get(module, self.lora_alpha)
        scaling = alpha / (math.sqrt(rank) if self.use_rslora else rank)
        if not abs(scaling) < 1e30:
            raise AdapterError(f"adapter_config.json gives {module} a lora_alpha of {alpha}")
        return rank, scaling

    def base_warning(self) -> str | None:
        """`base_model_name_or_path` is often stale or local, so it can cause a warning but no refusal."""
        if _QUANTIZED.search(name := self.base_model_name_or_path):
            return (
                f"it was trained on {name!r}, which looks quantized, so its answers here may differ slightly"
            )
        if name.startswith(("/", ".", "~")) or "\\" in name:
            return (
                f"it names its base by a path, {name!r}, so only its shapes can be checked against this model"
            )
        return None


def read_config(folder: Path) -> LoraConfig:
    path = folder / "adapter_config.json"
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise AdapterError(f"adapter_config.json is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        fields = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        fields = {key: value for key, value in fields.items() if value is not None}
        _refuse_unsupported_variants(fields)
        return msgspec.convert(fields, LoraConfig, strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise AdapterError(f"adapter_config.json cannot be read: {error}") from error


def _refuse_unsupported_variants(fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise AdapterError(f"peft_type is {kind!r}, but only 'LORA' adapters can be served")
    if (bias := fields.get("bias", "none")) != "none":
        raise AdapterError(f"bias is {bias!r}, which changes the base model's biases. Only 'none' is served")
    if str(start := fields.get("init_lora_weights", True)).lower() not in _INITIALISATIONS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights is {start!r}, so the adapter may assume changed base weights. Convert it to "
            "plain LoRA with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
    # A field that we do not know may be a variant newer than this code, so it must be switched off.
    for key, value in fields.items():
        if value and key not in _HARMLESS and key not in LoraConfig.__struct_fields__:
            raise AdapterError(
                f"adapter_config.json sets {key}, which may be a variant of LoRA that cannot be served. "
                "If it does not change the arithmetic, delete it"
            )
