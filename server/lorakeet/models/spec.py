"""Reads a model's `config.json` into the sizes and options that the engine needs."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from transformers import AutoConfig, PreTrainedConfig

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import Activation, Routing
from lorakeet.models.families import FAMILIES, MODULES, Family
from lorakeet.models.rotary import Rotary

_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
MAX_HEAD = 256
MAX_LATENT, MAX_LATENT_ROTARY = 512, 64


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention (MLA): the KV cache holds one latent vector for all heads."""

    size: int
    """kv_lora_rank."""
    key: int
    """qk_nope_head_dim."""
    value: int
    """v_head_dim."""


@dataclass(frozen=True)
class ExpertsSpec:
    num_experts: int
    width: int
    shared_width: int
    routing: Routing
    layers: frozenset[int]


@dataclass(frozen=True)
class ModelSpec:
    config: PreTrainedConfig
    family: Family
    modules: dict[str, str]
    """Module names by role: see `families.MODULES`."""
    biased: frozenset[str]
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    """With MLA, qk_rope_head_dim."""
    vocab_size: int
    tie_word_embeddings: bool
    norm_eps: float
    activation: Activation
    attention_scale: float
    attention_softcap: float
    logit_softcap: float
    logit_divisor: float
    embedding_multiplier: float
    windows: tuple[int, ...]
    """Each layer's sliding window, or 0 for full attention."""
    rotaries: tuple[Rotary, ...]
    """Each layer's rotary embedding."""
    latent: LatentSpec | None
    experts: ExpertsSpec | None
    folder: Path | None = None
    """Where `config.json` was read from."""

    @property
    def max_positions(self) -> int:
        return min(rotary.max_positions for rotary in self.rotaries)


def read_spec(folder: Path) -> ModelSpec:
    """Needs `config.json` alone, so a model can be refused before its weights are fetched."""
    try:
        fields = json.loads((folder / "config.json").read_bytes())
        kind = str(fields.pop("model_type", None))
    except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
        raise ModelError(f"the model's config.json cannot be read: {error}") from error
    if kind == "mistral" and "layer_types" in fields:
        kind = "ministral"  # As AutoConfig.from_pretrained does: Mistral's own code ignores layer_types.
    if kind not in FAMILIES:
        raise ModelError(f"model type {kind!r} is not supported. These are: {', '.join(FAMILIES)}")
    if fields.get("quantization_config") or fields.get("quantization"):
        raise ModelError("the model is quantized, which is not supported. Serve its 16-bit original")
    try:
        whole = AutoConfig.for_model(kind, **fields)
        spec = _validated(_build_spec(whole.get_text_config(), FAMILIES[kind]))
        # A multimodal model's LM head belongs to the outer model, whose config can untie it.
        tied = spec.tie_word_embeddings and bool(whole.tie_word_embeddings)
        return replace(spec, tie_word_embeddings=tied, folder=folder.absolute())
    except ModelError:
        raise
    except Exception as error:  # transformers raises whatever its validators do
        raise ModelError(f"the model's config.json is not valid: {error}") from error


class _DeclaredFields:
    """Reads only the fields that the config's class declares, as transformers' model code does.

    A config object also keeps unknown keys of its file, which have no effect on the model.
    """

    def __init__(self, config: PreTrainedConfig, family: Family) -> None:
        self._config, self._fixed = config, family.fixed

    def __call__(self, *names: str, default: Any = None) -> Any:
        for name in names:
            if name in self._fixed:
                return self._fixed[name] or default
            if hasattr(type(self._config), name):
                return getattr(self._config, name) or default
        return default


def _build_spec(config: PreTrainedConfig, family: Family) -> ModelSpec:
    field, layers = _DeclaredFields(config, family), config.num_hidden_layers
    for name, value in family.required.items():
        if field(name) != (value or None):
            raise ModelError(f"the model has {name}={field(name)!r}, and only {value!r} is supported")
    if (function := field("hidden_activation", "hidden_act")) not in _ACTIVATIONS:
        raise ModelError(f"the model's activation, {function!r}, is not supported")
    modules = {role: name for role, name in {**MODULES, **family.modules}.items() if name}
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    layer_types = field("layer_types", default=["sliding_attention"] * layers)
    if unknown := set(layer_types) - {"full_attention", "sliding_attention", "attention"}:
        raise ModelError(f"the model has layers of type {min(unknown)!r}, which is not supported")
    rotaries = {kind: Rotary.of(config, kind, head_dim) for kind in layer_types}
    scale, latent = field("query_pre_attn_scalar", default=head_dim) ** -0.5, None
    scale = field("attention_multiplier", default=scale)
    # Granite multiplies every update by this. Dividing the residual by it instead gives the same norms.
    residual_multiplier = field("residual_multiplier", default=1)
    if field("kv_lora_rank"):
        latent = LatentSpec(config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim)
        scale = (latent.key + head_dim) ** -0.5 * _yarn_mscale_squared(dict(config.rope_parameters or {}))
    return ModelSpec(
        config=config,
        family=family,
        modules=modules,
        biased=family.biased.union(
            "qkvo" if field("attention_bias") else (), ["gate", "up", "down"] if field("mlp_bias") else ()
        ),
        num_layers=layers,
        hidden_size=config.hidden_size,
        intermediate_size=field("shared_intermediate_size", "intermediate_size", default=0),
        num_heads=config.num_attention_heads,
        num_kv_heads=1 if latent else config.num_key_value_heads,
        head_dim=head_dim,
        vocab_size=config.vocab_size,
        tie_word_embeddings=config.tie_word_embeddings,
        norm_eps=float(field("rms_norm_eps", "layer_norm_eps", default=0)) / residual_multiplier**2,
        activation=Activation(_ACTIVATIONS[function], gated="gate" in modules),
        attention_scale=scale,
        attention_softcap=float(field("attn_logit_softcapping", default=0)),
        logit_softcap=float(field("final_logit_softcapping", default=0)),
        logit_divisor=float(field("logits_scaling", default=1)),
        embedding_multiplier=field("embedding_multiplier", default=1) / residual_multiplier,
        windows=tuple(
            field("sliding_window", default=0) * (kind == "sliding_attention") for kind in layer_types
        ),
        rotaries=tuple(rotaries[kind] for kind in layer_types),
        latent=latent,
        experts=_experts(field, layers),
    )


def _yarn_mscale_squared(rope: dict[str, Any]) -> float:
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2


def _experts(field: _DeclaredFields, layers: int) -> ExpertsSpec | None:
    sparse = frozenset(
        layer
        for layer in range(field("first_k_dense_replace", default=0), layers)
        if layer not in field("mlp_only_layers", default=())
        and (layer + 1) % field("decoder_sparse_step", default=1) == 0
    )
    if not (sparse and (count := field("n_routed_experts", "num_local_experts", "num_experts"))):
        return None
    width = field("moe_intermediate_size", "intermediate_size")
    scale = float(field("routed_scaling_factor", default=1))
    routing = Routing(field("num_experts_per_tok", default=0), bool(field("norm_topk_prob")), scale)
    return ExpertsSpec(count, width, width * field("n_shared_experts", default=0), routing, sparse)


def _validated(spec: ModelSpec) -> ModelSpec:
    if (
        min(
            spec.num_layers,
            spec.hidden_size,
            spec.intermediate_size,
            spec.vocab_size,
            spec.num_kv_heads,
            spec.head_dim,
        )
        < 1
    ):
        raise ValueError("a size is not positive")
    if spec.num_heads % spec.num_kv_heads:
        raise ValueError(f"{spec.num_heads} attention heads cannot share {spec.num_kv_heads} KV heads")
    if spec.experts and not 0 < spec.experts.routing.top_k <= spec.experts.num_experts:
        raise ValueError(f"num_experts_per_tok must be from 1 to {spec.experts.num_experts}")
    if spec.head_dim > (MAX_LATENT_ROTARY if spec.latent else MAX_HEAD) or (
        spec.latent and spec.latent.size > MAX_LATENT
    ):
        raise ModelError(
            f"the model's attention heads are too large. The limit is {MAX_HEAD}, "
            f"or {MAX_LATENT} + {MAX_LATENT_ROTARY} with latent attention"
        )
    return spec
