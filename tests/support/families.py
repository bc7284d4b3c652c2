"""Tiny models that keep each family's odd dimensions."""

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + index / 48 for index in range(48)],
    "long_factor": [2 + index / 4 for index in range(48)],
}
GEMMA = HEADS | {"head_dim": 256, "sliding_window": 12}
DEEPSEEK = EXPERTS | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "n_routed_experts": 6,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    "rms_norm_eps": 1e-2,
}
GRANITE = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.263,
    "logits_scaling": 0.7,
    "rms_norm_eps": 0.3,
}
QWEN_3_5 = HEADS | {
    "head_dim": 40,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 1]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
GEMMA_4 = HEADS | {
    "head_dim": 24,
    "global_head_dim": 512,
    "sliding_window": 12,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
    "rms_norm_eps": 1e-2,
}
GEMMA_4_DENSE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MINISTRAL_3 = HEADS | {
    "head_dim": 20,
    "rope_parameters": YARN
    | {
        "factor": 32.0,
        "original_max_position_embeddings": 16,
        "rope_theta": 1e4,
        "llama_4_scaling_beta": 0.3,
    },
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}

DENSE_PROJECTIONS = (
    r".*(self_attn|linear_attn|mlp|shared_expert)\.(in_proj_\w+|(q|k|v|o|out|gate|up|down)_proj)"
)
"""For `target_modules`: all but routers and routed experts."""

FAMILIES = {
    "llama-3": ("llama", {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 32}}),
    "vicuna": (
        "llama",
        {"num_key_value_heads": 6, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "smollm2": ("llama", {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}),
    "biased-llama": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "mistral": ("mistral", {"sliding_window": 12}),
    "ministral": (
        "ministral",
        {"head_dim": 12, "sliding_window": 12, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "nemo": ("mistral", {"head_dim": 32, "sliding_window": None, "vocab_size": 131072}),
    "qwen2": (
        "qwen2",
        HEADS
        | {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1, "rope_scaling": YARN},
    ),
    "qwen3": ("qwen3", HEADS | {"head_dim": 40, "tie_word_embeddings": True}),
    "phi-3": (
        "phi3",
        HEADS | {"hidden_size": 384, "original_max_position_embeddings": 64, "rope_scaling": LONGROPE},
    ),
    "phi-2": ("phi", HEADS | {"hidden_size": 320, "partial_rotary_factor": 0.4}),
    "gemma": ("gemma", {"head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 1}),
    "gemma-2": (
        "gemma2",
        GEMMA | {"query_pre_attn_scalar": 144, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma-3": (
        "gemma3_text",
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma-4-e2b": (
        "gemma4",
        GEMMA_4
        | {
            "num_hidden_layers": 5,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "global_head_dim": 48,
        }
        | {
            "layer_types": [
                "sliding_attention",
                "full_attention",
                "sliding_attention",
                "sliding_attention",
                "full_attention",
            ]
        }
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 259},
    ),
    "gemma-4-12b": ("gemma4_unified", GEMMA_4_DENSE),
    "gemma-4-moe": (
        "gemma4_text",
        GEMMA_4_DENSE
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 5, "top_k_experts": 3}
        | {"moe_intermediate_size": 20, "global_head_dim": 48},
    ),
    "gpt-oss": (
        "gpt_oss",
        HEADS
        | {"head_dim": 20, "sliding_window": 12, "num_local_experts": 5, "num_experts_per_tok": 3}
        | {"intermediate_size": 72, "swiglu_limit": 1.0, "rope_parameters": YARN | {"truncate": False}},
    ),
    "qwen3.5": ("qwen3_5", QWEN_3_5),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        QWEN_3_5 | EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 28},
    ),
    "qwen3-vl": ("qwen3_vl", {"head_dim": 12, "rope_parameters": MROPE}),
    "qwen2.5-vl": ("qwen2_5_vl", {"rope_parameters": MROPE}),
    "ministral-3": ("mistral3", MINISTRAL_3),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "olmo-3": (
        "olmo3",
        {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": YARN},
    ),
    "granite-3": ("granite", GRANITE | {"attention_bias": True}),
    "granite-4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "num_local_experts": 0}
        | {"shared_intermediate_size": 88, "mamba_n_heads": 8},
    ),
    "deepseek": ("deepseek_v2", DEEPSEEK),
    "mixtral": ("mixtral", HEADS | {"num_local_experts": 5}),
    "qwen3-moe": (
        "qwen3_moe",
        HEADS | EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "mlp_only_layers": [0], "head_dim": 24},
    ),
}
