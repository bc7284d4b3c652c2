"""Reads `adapter_config.json`, and refuses the variants of LoRA that cannot be served.

Each field of PEFT's `LoraConfig` is in one of three places: `LoraConfig` (it is served), `IGNORED_FIELDS` or
`REFUSED_FIELDS`. A test fails when PEFT gains a field that is in none.
"""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from lorakeet.common.errors import AdapterError

MAX_CONFIG_BYTES = 16 << 20

IGNORED_FIELDS = {
    "revision": "it describes the base model",
    "inference_mode": "training only",
    "lora_dropout": "training only",
    "runtime_config": "training only",
    "megatron_config": "training only",
    "megatron_core": "training only",
    "velora_config": "training only: a forward pass is plain LoRA",
    "monteclora_config": "training only: a forward pass is plain LoRA",
    "bias": "the tensors show which of the base model's biases were trained",
    "fan_in_fan_out": "PEFT turns it off for nn.Linear",
    "qalora_group_size": "it counts only with use_qalora",
    "loftq_config": "it counts only with its init_lora_weights",
    "eva_config": "it counts only with its init_lora_weights",
    "corda_config": "it counts only with its init_lora_weights",
    "astra_config": "it counts only with its init_lora_weights",
    "lora_ga_config": "it counts only with its init_lora_weights",
}
"""With the reason why each cannot change an answer."""

REFUSED_FIELDS = {
    "layer_replication": "repeats layers of the base model. Merge the adapter, and serve that as a model",
    "alora_invocation_tokens": "turns the adapter on only after those tokens (aLoRA)",
    "use_bdlora": "saves block-diagonal factors (BD-LoRA). Merge the adapter, and serve that as a model",
    "arrow_config": "routes each token among several adapters (Arrow). Serve them one by one",
    "kasa_config": "changes the base model's weights (KaSA). Merge the adapter, and serve that as a model",
}
"""With what each does when it is set."""

INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "lora_ga", "loftq")
"""Prefixes, since `pissa_niter_4` is one."""

Rank = Annotated[int, msgspec.Meta(gt=0)]


class LoraConfig(msgspec.Struct):
    """The fields that are served, with the meanings and the defaults that PEFT gives them."""

    peft_type: str = "LORA"
    task_type: str = ""
    peft_version: str | float = ""
    base_model_name_or_path: str = ""
    auto_mapping: dict[str, Any] = {}
    r: Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    init_lora_weights: bool | str = True
    use_rslora: bool = False
    use_dora: bool = False
    use_qalora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | str | msgspec.UnsetType | None = msgspec.UNSET
    """Null stands for PEFT's defaults. PEFT always writes the key, so only a hand-written config lacks it."""
    target_parameters: list[str] = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []
    layers_pattern: list[str] | str = []
    modules_to_save: list[str] = []
    trainable_token_indices: list[int] | dict[str, list[int]] = []
    ensure_weight_tying: bool = False
    other_fields: dict[str, Any] = {}
    """Those that PEFT does not know, and so drops. Trainers leave notes there."""

    def saved_before(self, *version: int) -> bool:
        """Whether `peft_version` is older than this one. False if it is absent, as it is before 0.18."""
        found = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", str(self.peft_version))
        return bool(found and tuple(map(int, found.groups())) < version)

    def base_model_hint(self) -> str:
        """A sentence to append to an error that another base model would explain."""
        declared = self.base_model_name_or_path
        return f". The adapter names {declared!r:.200} as its base" if declared else ""


_FLAGS = [field.name for field in msgspec.structs.fields(LoraConfig) if field.type is bool]
_SERVED_FIELDS = frozenset(LoraConfig.__struct_fields__) - {"other_fields"}
_KNOWN_FIELDS = _SERVED_FIELDS.union(IGNORED_FIELDS, REFUSED_FIELDS)
_NULL_IS_NOT_THE_DEFAULT = ("r", "lora_alpha", "target_modules")


def read_config(folder: Path) -> LoraConfig:
    path = folder / "adapter_config.json"
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise AdapterError(f"adapter_config.json is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        fields = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        _refuse_other_methods(fields)
        served = {
            key: value
            for key, value in fields.items()
            if key in _SERVED_FIELDS and (value is not None or key in _NULL_IS_NOT_THE_DEFAULT)
        }
        served["other_fields"] = {key: value for key, value in fields.items() if key not in _KNOWN_FIELDS}
        config = msgspec.convert(served, LoraConfig, strict=False)
    except (OSError, ValueError, RecursionError) as error:
        raise AdapterError(f"adapter_config.json cannot be read: {error}") from error
    _refuse_variants(fields, config)
    targets = config.target_modules
    if isinstance(targets, list) and targets and (targets == ["all-linear"] or max(map(len, targets)) == 1):
        # A string that was made a list for JSON, by `[text]` or `list(text)`. As a list it matches nothing.
        config.target_modules = "".join(targets)
    return config


def _refuse_other_methods(fields: dict[str, Any]) -> None:
    if (peft_type := fields.get("peft_type")) == "LORA":
        return
    if str(peft_type).upper().removeprefix("PEFTTYPE.") == "LORA":
        raise AdapterError(f'peft_type is {peft_type!r}, which PEFT does not know. Write "LORA"')
    if peft_type is not None:
        raise AdapterError(
            f"peft_type is {peft_type!r:.100}, but only 'LORA' adapters can be served. "
            "Merge the adapter, and serve that as a model"
        )
    if "lora_parameters" in fields or "fine_tune_type" in fields:
        raise AdapterError(
            "adapter_config.json is in MLX's format, not PEFT's. Convert the adapter to PEFT's, "
            "or merge it with mlx_lm.fuse and serve that as a model"
        )
    if "swift_type" in fields:
        raise AdapterError("adapter_config.json is in ms-swift's own format. Train with its PEFT back end")
    raise AdapterError('adapter_config.json has no peft_type. For a LoRA adapter, add "peft_type": "LORA"')


def _refuse_variants(fields: dict[str, Any], config: LoraConfig) -> None:
    for field, effect in REFUSED_FIELDS.items():
        # PEFT reads {} as a variant's config with its defaults.
        if fields.get(field) not in (None, False, []):
            raise AdapterError(f"{field} cannot be served. It {effect}")
    for field in _FLAGS:
        if isinstance(value := fields.get(field), str) and not getattr(config, field):
            raise AdapterError(
                f"{field} is the string {value!r}, which PEFT takes for true. Remove the quotes"
            )
    init = str(config.init_lora_weights).lower()
    if init.startswith(INITS_THAT_CHANGE_THE_BASE):
        way_out = (
            "Merge it into those weights, and serve that as a model"
            if init == "loftq"
            else "Convert it with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)"
        )
        raise AdapterError(
            f"init_lora_weights is {config.init_lora_weights!r:.100}, so the adapter was trained on changed "
            f"base weights. {way_out}"
        )
    if init not in INITS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"init_lora_weights is {config.init_lora_weights!r:.100}, which this server does not know. "
            "If that method leaves the base weights unchanged, set it to true"
        )
