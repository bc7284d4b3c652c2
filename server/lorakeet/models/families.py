"""How each family of models differs from Llama, where its config does not say so."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

MODULES = {
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "final_norm": "norm",
    "router": "mlp.gate",
    "experts": "mlp.experts",
    "shared_experts": "mlp.shared_experts",
}
"""Llama's modules by role, and the usual names of experts. Other roles, such as q_norm, exist only
in the families that name a module for them."""


@dataclass(frozen=True)
class Family:
    modules: Mapping[str, str | None] = field(default_factory=dict)
    """Overrides of MODULES. Roles that name the same module are fused in it, as in qkv_proj. With `gate`
    None the MLP is not gated, and a norm that is None is left out."""
    biased: frozenset[str] = frozenset()
    """The roles, "head" among them, that have a bias whatever the config says."""
    layer_norm: bool = False
    norm_offset: float = 0.0
    """Added to each norm's weight."""
    scaled_embedding: bool = False
    parallel_mlp: bool = False
    """The MLP runs beside attention, on the same input."""
    gated_attention: bool = False
    norm_values: bool = False
    """These two are in `AttentionOptions`."""
    qk_norm_spans_heads: bool = False
    partial_rotary: bool = False
    """Unscaled RoPE follows `partial_rotary_factor`. In other families transformers ignores it there."""
    scales_queries: bool = False
    """By their position: see `Rotary`."""
    clamped_activation: bool = False
    interleaved_experts: bool = False
    """The fused experts are stored [experts, inputs, outputs], with gate and up in alternate outputs."""
    overflows_float16: bool = False
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    """Those that the config may list. `linear_attention` is Gated DeltaNet."""
    per_layer_fields: tuple[str, ...] = ()
    """The fields that the config's `per_layer_config` may set."""
    fixed: Mapping[str, object] = field(default_factory=dict)
    """Config fields that transformers ignores for this family, with the value that its code hard-wires."""
    required: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    """Fields of the config, with the only values that we can serve."""
    default_lora_targets: tuple[str, ...] = ("q_proj", "v_proj")
    """What PEFT adapts when a config's `target_modules` is null."""
    text_prefix: str = "model."
    """What precedes `layers` in the names of transformers' modules."""
    non_text_modules: tuple[str, ...] = ()
    """Parts that generating text never runs. A checkpoint's and an adapter's tensors for them are skipped."""
    text_types: tuple[str, ...] = ()
    """For a multimodal model whose `text_config` names its own family: those that it may name."""


def _multimodal(text: Family, *non_text_modules: str) -> Family:
    return replace(
        text, text_prefix="model.language_model.", non_text_modules=text.non_text_modules + non_text_modules
    )


_HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
_SANDWICH = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
_LLAVA_VISION = ("vision_tower", "multi_modal_projector")
_GEMMA = Family(norm_offset=1, scaled_embedding=True, required={"use_bidirectional_attention": (False,)})
_GEMMA_3 = replace(
    _GEMMA,
    modules=_SANDWICH | _HEAD_NORMS,
    overflows_float16=True,
    fixed={"attn_logit_softcapping": None},
    non_text_modules=_LLAVA_VISION,
)
_GEMMA_4 = Family(
    _SANDWICH
    | _HEAD_NORMS
    | {
        "layer_scalar": "layer_scalar",
        "router_norm": "router.scale",
        "router": "router.proj",
        "expert_scales": "router.per_expert_scale",
        "experts_norm": "pre_feedforward_layernorm_2",
        "experts": "experts",
        "after_experts": "post_feedforward_layernorm_2",
        "shared_experts": "mlp",
        "after_shared_experts": "post_feedforward_layernorm_1",
        "per_layer_table": "embed_tokens_per_layer",
        "per_layer_in": "per_layer_model_projection",
        "per_layer_norm": "per_layer_projection_norm",
        "per_layer_gate": "per_layer_input_gate",
        "per_layer_out": "per_layer_projection",
        "after_per_layer": "post_per_layer_input_norm",
    },
    scaled_embedding=True,
    norm_values=True,
    per_layer_fields=("head_dim", "num_key_value_heads"),
    fixed={"attention_multiplier": 1, "norm_topk_prob": True},
    required={"use_bidirectional_attention": (None, "vision")},
)
_GEMMA_4_MULTIMODAL = _multimodal(
    _GEMMA_4, "vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder"
)
_QWEN_2, _QWEN_3 = Family(biased=frozenset("qkv")), Family(_HEAD_NORMS)
_QWEN_3_5 = Family(
    _HEAD_NORMS | {"delta": "linear_attn", "delta_norm": "linear_attn.norm"},
    norm_offset=1,
    gated_attention=True,
    partial_rotary=True,
    layer_types=("full_attention", "linear_attention"),
    required={"hidden_act": ("silu", "swish")},
    non_text_modules=("visual", "mtp"),
)
_QWEN_3_5_MOE = replace(
    _QWEN_3_5,
    modules={
        **_QWEN_3_5.modules,
        "shared_experts": "mlp.shared_expert",
        "shared_gate": "mlp.shared_expert_gate",
    },
    fixed={"norm_topk_prob": True},
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "ministral3": Family(scales_queries=True),
    "mistral3": _multimodal(Family(text_types=("mistral", "ministral", "ministral3")), *_LLAVA_VISION),
    "mixtral": Family(fixed={"norm_topk_prob": True}),
    "qwen2": _QWEN_2,
    "qwen2_5_vl": _multimodal(_QWEN_2, "visual"),
    "qwen3": _QWEN_3,
    "qwen3_moe": _QWEN_3,
    "qwen3_vl": _multimodal(_QWEN_3, "visual"),
    "qwen3_5": _multimodal(_QWEN_3_5),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe": _multimodal(_QWEN_3_5_MOE),
    "qwen3_5_moe_text": _QWEN_3_5_MOE,
    "phi": Family(
        {"o": "self_attn.dense", "gate": None, "up": "mlp.fc1", "down": "mlp.fc2"}
        | {"mlp_norm": None, "final_norm": "final_layernorm"},
        biased=frozenset([*"qkvo", "up", "down", "head"]),
        layer_norm=True,
        required={"qk_layernorm": (False,)},
        parallel_mlp=True,
        partial_rotary=True,
        default_lora_targets=("q_proj", "v_proj", "fc1", "fc2"),
    ),
    "phi3": Family(
        dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(["gate", "up"], "mlp.gate_up_proj"),
        partial_rotary=True,
    ),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, modules=_SANDWICH, overflows_float16=True),
    "gemma3_text": _GEMMA_3,
    "gemma3": replace(
        _GEMMA_3,
        fixed={"attn_logit_softcapping": None, "final_logit_softcapping": None},
        text_prefix="model.language_model.",
    ),
    "gemma4": _GEMMA_4_MULTIMODAL,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified": _GEMMA_4_MULTIMODAL,
    "gemma4_unified_text": _GEMMA_4,
    "gpt_oss": Family(
        {"router": "mlp.router", "sinks": "self_attn.sinks"},
        biased=frozenset(["router", "gate", "up", "down"]),
        clamped_activation=True,
        interleaved_experts=True,
        fixed={"norm_topk_prob": True},  # Its softmax over the top k logits is the same.
    ),
    "smollm3": Family(),
    "olmo3": Family(
        _SANDWICH | _HEAD_NORMS | dict.fromkeys(["attention_norm", "mlp_norm"]), qk_norm_spans_heads=True
    ),
    "granite": Family(),
    "granitemoehybrid": Family(
        dict.fromkeys(["gate", "up"], "shared_mlp.input_linear") | {"down": "shared_mlp.output_linear"},
        required={"num_local_experts": (0,)},
        layer_types=("full_attention",),
    ),
    "deepseek_v2": Family(
        {"latent_norm": "self_attn.kv_a_layernorm"},
        fixed={"norm_topk_prob": False},
        required={"q_lora_rank": (None,), "topk_method": ("greedy",), "mlp_bias": (False,)},
    ),
}
"""By `model_type`."""

_SPELLINGS = {
    "block_sparse_moe.": "mlp.",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
    "model.language_model.": "model.",
    "language_model.": "",
}
_SPELLING = re.compile("|".join(map(re.escape, _SPELLINGS)))


def canonical_name(name: str) -> str:
    """Rewrites Mixtral's tensor names, and those of a multimodal model's text part, to Llama's."""
    return _SPELLING.sub(lambda found: _SPELLINGS[found[0]], name)


def other_spellings(module: str) -> list[str]:
    """The names that a checkpoint may have for a module with this canonical name."""
    mixtral = f"{module}."
    for spelling in "block_sparse_moe.", ".w1.", ".w3.", ".w2.":
        mixtral = mixtral.replace(_SPELLINGS[spelling], spelling)
    multimodal = [module.replace("model.", "model.language_model.", 1), f"language_model.{module}"]
    return [*multimodal, mixtral.rstrip(".")] if ".experts." in module else multimodal
