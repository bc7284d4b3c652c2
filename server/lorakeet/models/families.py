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
}
"""Llama's modules, by role. Other families add the norms q_norm, k_norm, after_attention and after_mlp."""


@dataclass(frozen=True)
class Family:
    modules: Mapping[str, str | None] = field(default_factory=dict)
    """Overrides of MODULES. Roles that name the same module are fused in it, as in qkv_proj. With `gate`
    None the MLP is not gated; with `mlp_norm` None it runs in parallel with attention, on the same input."""
    biased: frozenset[str] = frozenset()
    """The roles, "head" among them, that have a bias whatever the config says."""
    layer_norm: bool = False
    norm_offset: float = 0.0
    """Added to each norm's weight."""
    scaled_embedding: bool = False
    fixed: Mapping[str, object] = field(default_factory=dict)
    """Config fields that transformers ignores for this family, with the value that its code hard-wires."""
    required: Mapping[str, object] = field(default_factory=dict)
    """Fields of the config, with the only value that we can serve."""
    default_lora_targets: tuple[str, ...] = ("q_proj", "v_proj")
    """What PEFT adapts when a config's `target_modules` is null."""
    text_prefix: str = "model."
    """What precedes `layers` in the names of transformers' modules."""
    non_text_modules: tuple[str, ...] = ()
    """Parts of a multimodal model that text never runs. An adapter's tensors for them are skipped."""


_HEAD_NORMS = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
_SANDWICH = {
    "after_attention": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
_GEMMA = Family(norm_offset=1, scaled_embedding=True, required={"use_bidirectional_attention": False})
_GEMMA_3 = replace(
    _GEMMA,
    modules=_SANDWICH | _HEAD_NORMS,
    fixed={"attn_logit_softcapping": None},
    non_text_modules=("vision_tower", "multi_modal_projector"),
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "mixtral": Family(fixed={"norm_topk_prob": True}),
    "qwen2": Family(biased=frozenset("qkv")),
    "qwen3": Family(_HEAD_NORMS),
    "qwen3_moe": Family(_HEAD_NORMS),
    "phi": Family(
        {"o": "self_attn.dense", "gate": None, "up": "mlp.fc1", "down": "mlp.fc2"}
        | {"mlp_norm": None, "final_norm": "final_layernorm"},
        biased=frozenset([*"qkvo", "up", "down", "head"]),
        layer_norm=True,
        required={"qk_layernorm": False},
        default_lora_targets=("q_proj", "v_proj", "fc1", "fc2"),
    ),
    "phi3": Family(
        dict.fromkeys("qkv", "self_attn.qkv_proj") | dict.fromkeys(["gate", "up"], "mlp.gate_up_proj")
    ),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, modules=_SANDWICH),
    "gemma3_text": _GEMMA_3,
    "gemma3": replace(
        _GEMMA_3,
        fixed={"attn_logit_softcapping": None, "final_logit_softcapping": None},
        text_prefix="model.language_model.",
    ),
    "granite": Family(),
    "granitemoehybrid": Family(
        dict.fromkeys(["gate", "up"], "shared_mlp.input_linear") | {"down": "shared_mlp.output_linear"},
        required={"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "deepseek_v2": Family(
        fixed={"norm_topk_prob": False},
        required={"q_lora_rank": None, "topk_method": "greedy", "mlp_bias": False},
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
