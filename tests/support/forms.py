"""The forms that trainers save, as arguments of `tiny.save_adapter`."""

QV = {"target_modules": ["q_proj", "v_proj"]}
EMBEDDING_AND_HEAD = {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}

FORMS = {
    "rank 1": {"rank": 1},
    "rank 2": {"rank": 2},
    "rank 80": {"rank": 80, "target_modules": ["q_proj", "down_proj"]},
    "regex": {"target_modules": r".*\.1\.mlp\.(up|down)_proj"},
    "excluded": {"exclude_modules": ["k_proj", "gate_proj"]},
    "one layer": QV | {"layers_to_transform": [1]},
    "rslora": {"rank": 16, "use_rslora": True, "lora_alpha": 6},
    "patterns": {
        "rank_pattern": {r"0\.self_attn\.[qk]_proj": 3, "q_proj": 17, "^model.layers.1.mlp.up_proj": 2},
        "alpha_pattern": {"layers.1.self_attn.v_proj": 40, ".*v_proj": 1, "proj": 99},
    },
    "dora": {"use_dora": True},
    "dora on q alone": {"use_dora": True, "target_modules": ["q_proj"], "rank": 3},
    "bias": {"lora_bias": True},
    "embedding and head": EMBEDDING_AND_HEAD,
    "parameters": {
        "target_modules": ["v_proj"],
        "target_parameters": ["q_proj.weight", "embed_tokens.weight"],
        "alpha_pattern": {"q_proj.weight": 30, "q_proj": 1},
    },
    "all biases": {"target_modules": ["v_proj"], "bias": "all"},
    "dora and its biases": {"target_modules": ["q_proj", "o_proj"], "bias": "lora_only", "use_dora": True},
    "embedding alone": {"target_modules": ["embed_tokens"]},
    "dora on embedding and head": EMBEDDING_AND_HEAD | {"use_dora": True},
    "bias on the head": {"target_modules": ["lm_head"], "lora_bias": True},
    "trained tokens": QV | {"trainable_token_indices": list(range(250, 3, -2))},
    "saved embedding and head": QV | {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved embedding": QV | {"modules_to_save": ["embed_tokens"]},
    "saved head": QV | {"modules_to_save": ["lm_head"]},
    "saved norms": QV | {"modules_to_save": ["input_layernorm", "norm"]},
    "added tokens": QV | {"vocab": 266},
    "added and saved": QV | {"vocab": 290, "modules_to_save": ["embed_tokens", "lm_head"]},
    "added and trained": QV | {"vocab": 263, "trainable_token_indices": [262, 7, 260]},
    "added with lora": EMBEDDING_AND_HEAD | {"vocab": 262},
}
TIED_FORMS = {
    "tied lora": {"target_modules": ["embed_tokens", "o_proj"], "ensure_weight_tying": True},
    "tied lora of its own rank": {"target_modules": ["embed_tokens", "o_proj"], "ensure_weight_tying": True}
    | {"rank_pattern": {"embed_tokens": 3}},
    "tied saved": QV | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "added and embedding saved": QV | {"vocab": 266, "modules_to_save": ["embed_tokens"]},
}
UNTIED_FORMS = {
    "trained tokens in embedding and head": QV
    | {"trainable_token_indices": {"embed_tokens": [5, 9], "lm_head": list(range(99))}}
}
