"""What each layer of a model is made of, as its config says."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from transformers import PreTrainedConfig

from lorakeet.common.errors import ModelError
from lorakeet.kernels.backend import Routing
from lorakeet.kernels.kv_cache import StateSpec
from lorakeet.models.config_fields import DeclaredFields
from lorakeet.models.rotary import Rotary

MAX_HEAD = 512
MAX_LATENT, MAX_LATENT_ROTARY = 512, 64
MAX_DELTA_HEAD = 128


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention (MLA): the KV cache holds one latent vector for all heads."""

    size: int
    """kv_lora_rank."""
    key: int
    """qk_nope_head_dim."""
    value: int
    """v_head_dim."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    layer_type: str
    num_heads: int
    num_kv_heads: int
    head_dim: int
    """With MLA, qk_rope_head_dim."""
    scale: float
    softcap: float
    window: int
    """0 is full attention."""
    rotary: Rotary
    kv: Literal["separate", "values_from_keys", "shared"]
    """As in `AttentionOptions`. A `shared` layer reads the cache of the last layer of its type with one."""
    latent: LatentSpec | None


@dataclass(frozen=True)
class ExpertsSpec:
    num_experts: int
    width: int
    routing: Routing


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | StateSpec
    """A `StateSpec`, with the heads of all ranks, is Gated DeltaNet."""
    mlp_width: int
    """Of the MLP that every token passes. Beside experts, that is the shared expert, and may be 0."""
    experts: ExpertsSpec | None


def read_layers(field: DeclaredFields) -> tuple[LayerSpec, ...]:
    count = field.config.num_hidden_layers
    layer_types = field("layer_types", default=["sliding_attention"] * count)
    first_shared = count - field("num_kv_shared_layers", default=0)
    if missing := set(layer_types) - set(layer_types[: max(first_shared, 0)]):
        raise ValueError(f"num_kv_shared_layers leaves no {min(missing)} layer with keys of its own")
    if set(layer_types) == {"linear_attention"}:
        raise ModelError("the model's layer_types are all 'linear_attention', which is not supported")
    configs = list(field.config.per_layer_config) if field.family.per_layer_fields else [field.config] * count
    first_configs = {layer_type: configs[layer_types.index(layer_type)] for layer_type in layer_types}
    attentions = {
        layer_type: _gated_delta(field)
        if layer_type == "linear_attention"
        else _attention(field, config, layer_type)
        for layer_type, config in first_configs.items()
    }
    layers = []
    for index, layer_type in enumerate(layer_types):
        attention = attentions[layer_type]
        width = field("shared_intermediate_size", "intermediate_size", default=0)
        if isinstance(attention, AttentionSpec):
            if _heads(configs[index]) != _heads(first_configs[layer_type]):
                raise ModelError(f"the model's per_layer_config differs among its {layer_type} layers")
            if not field("no_rope_layers", default=[1] * count)[index]:
                attention = replace(attention, rotary=attention.rotary.without_rotation())
            if index >= first_shared:
                attention = replace(attention, kv="shared")
                width *= 2 if field("use_double_wide_mlp") else 1
        if (experts := _experts(field, index)) and not field("enable_moe_block"):
            shared = experts.width * field("n_shared_experts", default=0)
            if (width := field("shared_expert_intermediate_size", default=shared)) < 0:
                raise ValueError("the shared expert's size is negative")
        elif width < 1:
            raise ValueError("intermediate_size is not positive")
        layers.append(LayerSpec(attention, width, experts))
    return tuple(layers)


def _heads(config: PreTrainedConfig) -> tuple[int, int, int]:
    """One layer's query heads, KV heads and head size."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_attention_heads, config.num_key_value_heads, head_dim


def _attention(field: DeclaredFields, config: PreTrainedConfig, layer_type: str) -> AttentionSpec:
    """`config` is the layer's own."""
    (num_heads, num_kv_heads, head_dim), latent = _heads(config), None
    scale = field("attention_multiplier") or field("query_pre_attn_scalar", default=head_dim) ** -0.5
    if field("kv_lora_rank"):
        latent, num_kv_heads = LatentSpec(config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim), 1
        scale = (latent.key + head_dim) ** -0.5 * _yarn_mscale_squared(dict(config.rope_parameters or {}))
    if min(num_heads, num_kv_heads, head_dim) < 1:
        raise ValueError("a size is not positive")
    if num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} attention heads cannot share {num_kv_heads} KV heads")
    if head_dim > (MAX_LATENT_ROTARY if latent else MAX_HEAD) or (latent and latent.size > MAX_LATENT):
        raise ModelError(
            f"the model's attention heads are too large. The limit is {MAX_HEAD}, "
            f"or {MAX_LATENT} + {MAX_LATENT_ROTARY} with latent attention"
        )
    is_sliding = layer_type == "sliding_attention"
    rotary = Rotary.of(config, layer_type, head_dim, partial=field.family.partial_rotary)
    if (rotated := 2 * len(rotary.frequencies)) > head_dim:
        raise ValueError(f"RoPE turns {rotated} values of each head, but head_dim is {head_dim}")
    if field.family.scales_queries:
        rotary = rotary.with_query_scaling(config)
    if field.declares("position_embedding_type") and field("position_embedding_type") != "rope":
        rotary = rotary.without_rotation()
    return AttentionSpec(
        layer_type=layer_type,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=float(scale),
        softcap=float(field("attn_logit_softcapping", default=0)),
        window=field("sliding_window", default=0) * is_sliding,
        rotary=rotary,
        kv="values_from_keys" if field("attention_k_eq_v") and not is_sliding else "separate",
        latent=latent,
    )


def _yarn_mscale_squared(rope: dict[str, Any]) -> float:
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim") or rope["factor"] <= 1:
        return 1.0
    return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2


def _gated_delta(field: DeclaredFields) -> StateSpec:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    sizes = {f"linear_{name}": field(f"linear_{name}", default=0) for name in names}
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} is not positive")
        if name.endswith("head_dim") and size > MAX_DELTA_HEAD:
            raise ModelError(f"the model has {name}={size}, and the limit is {MAX_DELTA_HEAD}")
    state = StateSpec(*sizes.values())
    if state.num_value_heads % state.num_key_heads:
        raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
    return state


def _experts(field: DeclaredFields, index: int) -> ExpertsSpec | None:
    if (
        index < field("first_k_dense_replace", default=0)
        or index in field("mlp_only_layers", default=())
        or (index + 1) % field("decoder_sparse_step", default=1)
        or not field("enable_moe_block", "n_routed_experts", "num_local_experts", "num_experts")
    ):
        return None
    count = field("n_routed_experts", "num_local_experts", "num_experts", default=0)
    routing = Routing(
        top_k=field("num_experts_per_tok", "top_k_experts", default=0),
        renormalize=bool(field("norm_topk_prob")),
        scale=float(field("routed_scaling_factor", default=1)),
        shared_gate="shared_gate" in field.family.modules,
    )
    if not 0 < routing.top_k <= count:
        raise ValueError(f"num_experts_per_tok must be from 1 to {count}")
    if (width := field("moe_intermediate_size", "intermediate_size", default=0)) < 1:
        raise ValueError("moe_intermediate_size is not positive")
    return ExpertsSpec(count, width, routing)
