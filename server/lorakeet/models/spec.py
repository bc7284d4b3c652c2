"""What a model's `config.json` says about its shape."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig

from lorakeet.common.errors import ModelError

FAMILIES = ("llama",)


@dataclass(frozen=True)
class ModelSpec:
    config: PreTrainedConfig
    layers: int
    hidden: int
    intermediate: int
    query_heads: int
    kv_heads: int
    head_size: int
    vocab: int
    max_positions: int
    norm_eps: float
    tied: bool
    attention_bias: bool
    mlp_bias: bool


def read_spec(folder: Path) -> ModelSpec:
    """Needs `config.json` alone, so a model can be refused before its weights are fetched."""
    try:
        fields = json.loads((folder / "config.json").read_bytes())
        family = fields.pop("model_type", None)
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise ModelError(f"the model's config.json cannot be read: {error}") from error
    if family not in FAMILIES:
        raise ModelError(f"model type {family!r} is not supported. These are: {', '.join(FAMILIES)}")
    if fields.get("quantization_config"):
        raise ModelError("the model is quantized, which is not supported. Serve its 16-bit original")
    try:
        config = AutoConfig.for_model(family, **fields)
    except Exception as error:
        raise ModelError(f"the model's config.json is not valid: {error}") from error
    if config.hidden_act != "silu":
        raise ModelError(f"the model's activation, {config.hidden_act!r}, is not supported")
    return ModelSpec(
        config=config,
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        query_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        vocab=config.vocab_size,
        max_positions=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
