"""Reads a model's `config.json` into the sizes and options that the engine needs."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from transformers import AutoConfig, PreTrainedConfig

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import Activation
from lorakeet.models.config_fields import DeclaredFields
from lorakeet.models.families import FAMILIES, MODULES, Family
from lorakeet.models.layer_spec import AttentionSpec, ExpertsSpec, LayerSpec, read_layers
from lorakeet.models.quantization.config import read_quantization
from lorakeet.models.quantization.schemes import Quantization
from lorakeet.models.rotary import Rotary

_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class ModelSpec:
    config: PreTrainedConfig
    family: Family
    modules: dict[str, str]
    """Module names by role: see `families.MODULES`."""
    biased: frozenset[str]
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    tie_word_embeddings: bool
    norm_eps: float
    activation: Activation
    logit_softcap: float
    logit_divisor: float
    embedding_multiplier: float
    per_layer_input_size: int
    """Gemma 4's second embedding gives each layer an input of this size. 0 is none."""
    folder: Path | None = None
    """Where `config.json` was read from."""
    quantization: Quantization | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @cached_property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        """Of the layers that are not recurrent."""
        return tuple(layer.attention for layer in self.layers if isinstance(layer.attention, AttentionSpec))

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """They are the same in every layer that has any."""
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @cached_property
    def rotaries(self) -> tuple[Rotary, ...]:
        """Each once."""
        return tuple(dict.fromkeys(attention.rotary for attention in self.attentions))

    @property
    def max_positions(self) -> int:
        return min(rotary.max_positions for rotary in self.rotaries)

    @cached_property
    def idle_modules(self) -> frozenset[str]:
        """Files may hold these for the layers that share a KV cache, but nothing runs them."""
        return frozenset(
            f"model.layers.{index}.{self.modules[role]}"
            for index, layer in enumerate(self.layers)
            if isinstance(layer.attention, AttentionSpec) and layer.attention.kv == "shared"
            for role in ("k", "v", "k_norm")
        )


def read_spec(folder: Path, quantization: str | None = None) -> ModelSpec:
    """Needs `config.json` alone, so a model can be refused before its weights are fetched.

    `quantization` is the value of --quantization.
    """
    try:
        fields = json.loads((folder / "config.json").read_bytes(), object_hook=_decode_float)
        kind = str(fields.pop("model_type", None))
    except (OSError, ValueError, AttributeError, TypeError, RecursionError) as error:
        raise ModelError(f"the model's config.json cannot be read: {error}") from error
    if kind == "mistral" and "layer_types" in fields:
        kind = "ministral"  # As AutoConfig.from_pretrained does: Mistral's own code ignores layer_types.
    if kind not in FAMILIES:
        raise ModelError(f"model type {kind!r} is not supported. These are: {', '.join(FAMILIES)}")
    quantized = read_quantization(fields, quantization)
    try:
        whole = AutoConfig.for_model(kind, **fields)
        text = whole.get_text_config()
        field = DeclaredFields(text, _text_family(FAMILIES[kind], text.model_type))
        field.refuse_unhandled()
        spec = _build_spec(field)
        # A multimodal model's LM head belongs to the outer model, whose config can untie it.
        tied = spec.tie_word_embeddings and bool(whole.tie_word_embeddings)
        if quantized and quantized.quantizes_head and not tied:
            raise ModelError("the model's lm_head is quantized too, which is not supported")
        return replace(spec, tie_word_embeddings=tied, folder=folder.absolute(), quantization=quantized)
    except ModelError:
        raise
    except Exception as error:  # transformers raises whatever its validators do
        raise ModelError(f"the model's config.json is not valid: {error}") from error


def _decode_float(fields: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _text_family(family: Family, text_type: str) -> Family:
    if not family.text_types:
        return family
    if text_type not in family.text_types:
        supported = ", ".join(family.text_types)
        raise ModelError(
            f"the model's text_config is of type {text_type!r}. These are supported: {supported}"
        )
    return replace(
        FAMILIES[text_type], text_prefix=family.text_prefix, non_text_modules=family.non_text_modules
    )


def _build_spec(field: DeclaredFields) -> ModelSpec:
    config, family = field.config, field.family
    if min(config.num_hidden_layers, config.hidden_size, config.vocab_size) < 1:
        raise ValueError("a size is not positive")
    per_layer_input_size = field("hidden_size_per_layer_input", default=0)
    if per_layer_input_size and field("vocab_size_per_layer_input") != config.vocab_size:
        raise ModelError(
            "the model's vocab_size_per_layer_input is not its vocab_size, which is not supported"
        )
    modules = {role: name for role, name in {**MODULES, **family.modules}.items() if name}
    # Granite multiplies every update by this. Dividing the residual by it instead gives the same norms.
    residual_multiplier = field("residual_multiplier", default=1)
    return ModelSpec(
        config=config,
        family=family,
        modules=modules,
        biased=family.biased.union(
            "qkvo" if field("attention_bias") else (), ["gate", "up", "down"] if field("mlp_bias") else ()
        ),
        layers=read_layers(field),
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        tie_word_embeddings=bool(field("tie_word_embeddings")) or not field.declares("tie_word_embeddings"),
        norm_eps=float(field("rms_norm_eps", "layer_norm_eps", default=0)) / residual_multiplier**2,
        activation=_activation(field, gated="gate" in modules),
        logit_softcap=float(field("final_logit_softcapping", default=0)),
        logit_divisor=float(field("logits_scaling", default=1)),
        embedding_multiplier=field("embedding_multiplier", default=1) / residual_multiplier,
        per_layer_input_size=per_layer_input_size,
    )


def _activation(field: DeclaredFields, gated: bool) -> Activation:
    if field.family.clamped_activation:
        limit, alpha = field("swiglu_limit", default=7), field("swiglu_alpha", default=1.702)
        return Activation("clamped_silu", gated, float(limit), float(alpha))
    if (function := field("hidden_activation", "hidden_act")) not in _ACTIVATIONS:
        raise ModelError(f"the model's activation, {function!r}, is not supported")
    return Activation(_ACTIVATIONS[function], gated)
