"""Checkpoints in the forms that are published, and models that cannot be served."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.common.errors import ModelError
from lorakeet.engine.budget import plan
from lorakeet.engine.config import EngineConfig
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES

QWEN_3_5 = FAMILIES["qwen3.5"][1] | {"model_type": "qwen3_5_text"}
GRANITE_4 = FAMILIES["granite-4"][1] | {"model_type": "granitemoehybrid"}


@pytest.mark.parametrize(
    ("fields", "settings", "reason"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}, {}, "'mine' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "is quantized"),
        ({"hidden_act": "relu2"}, {}, "'relu2', is not supported"),
        ({"model_type": "qwen2", "layer_types": ["chunked_attention"] * 2}, {}, "'chunked_attention'"),
        ({"head_dim": 640}, {}, "The limit is 512"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, {}, "'linear_attention'"),
        ({"model_type": "qwen3_5_text", "layer_types": ["sliding_attention"] * 2}, {}, "'sliding_attention'"),
        ({"model_type": "qwen3_5_text"}, {}, "all 'linear_attention'"),
        (QWEN_3_5 | {"linear_key_head_dim": 256}, {}, "linear_key_head_dim=256"),
        (QWEN_3_5 | {"linear_num_key_heads": 3}, {"tensor_parallel_size": 2}, "sizes work: 1$"),
        (GRANITE_4 | {"layer_types": ["mamba", "attention"]}, {}, "type '(linear_attention|mamba)'"),
        (GRANITE_4 | {"num_local_experts": 4}, {}, "num_local_experts=4"),
        (GRANITE_4 | {"residual_multiplier": 0}, {}, "residual_multiplier=0"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, {}, "attention='all'"),
        ({"model_type": "gemma4_text"}, {}, "vocab_size_per_layer_input"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, {}, "sets intermediate_size"),
        ({"model_type": "gpt_oss", "swiglu_limit": 0.0}, {}, "swiglu_limit=0.0"),
        ({"max_position_embeddings": 0}, {}, "max_position_embeddings=0"),
        (
            {
                "model_type": "deepseek_v2",
                "q_lora_rank": None,
                "num_experts_per_tok": 2,
                "n_shared_experts": -1,
            },
            {},
            "size is negative",
        ),
        ({"head_dim": 1}, {}, "head_dim is 1"),
        ({"is_causal": False}, {}, "is_causal=False"),
        ({"model_type": "mistral3", "text_config": {"model_type": "gemma"}}, {}, "of type 'gemma'"),
        ({"num_key_value_heads": 4}, {}, "cannot share 4 KV heads"),
        ({"model_type": "deepseek_v2", "q_lora_rank": 1536}, {}, "q_lora_rank=1536"),
        ({"vocab_size": 1 << 24}, {"memory_limit_bytes": 4 << 30}, "does not fit"),
        ({}, {"max_model_len": 513}, "knows 512 positions"),
        ({}, {"max_model_len": 512, "kv_cache_bytes": 20_000}, "has room for 48 tokens"),
        ({}, {"tensor_parallel_size": 3}, "sizes work: 1, 2"),
    ],
)
def test_a_model_is_refused_from_its_config_alone(tmp_path, fields, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | tiny.SHAPE | fields))
    with pytest.raises(ModelError, match=reason):
        plan(EngineConfig(model=str(tmp_path), device="cpu", **settings))


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (None, "have no model.norm.weight"),
        (torch.ones(9), r"is \[9\]"),
        (torch.ones(72).char(), "unquantized"),
    ],
)
def test_weights_that_do_not_fit_their_config_are_named(tmp_path, norm, reason):
    weights = load_file(file := tiny.save_model(tmp_path) / "model.safetensors") | {"model.norm.weight": norm}
    save_file({name: tensor.clone() for name, tensor in weights.items() if tensor is not None}, file)
    with pytest.raises(ModelError, match=reason):
        running(tmp_path)


def with_tensors(model, names):
    weights = load_file(file := model / "model.safetensors") | {name: torch.ones(5, 72) for name in names}
    save_file({name: tensor.clone() for name, tensor in weights.items()}, file)
    return model


@pytest.mark.parametrize(
    ("added", "named"),
    [
        ("model.layers.0.mlp.experts.down_proj_bias", "experts.0.down_proj.bias and 4 more"),
        ("model.layers.2.input_layernorm.weight", "layers.2.input_layernorm.weight, which"),
    ],
)
def test_a_tensor_that_no_layer_reads_is_refused_by_name(tmp_path, added, named):
    model = tiny.save_model(tmp_path, "mixtral", **FAMILIES["mixtral"][1])
    with pytest.raises(ModelError, match=named):
        running(with_tensors(model, [added]))


@pytest.mark.parametrize(
    ("kind", "family", "added"),
    [
        ("qwen3_5_moe", "qwen3.5-moe", ["mtp.fc.weight", "model.layers.1.self_attn.rotary_emb.inv_freq"]),
        ("gemma4_text", "gemma-4-e2b", ["model.layers.3.self_attn.k_proj.weight"]),
    ],
)
def test_tensors_that_are_published_but_never_run_are_skipped(tmp_path, kind, family, added):
    with running(with_tensors(tiny.save_model(tmp_path, kind, **FAMILIES[family][1]), added)) as engine:
        tiny.assert_matches(generate(engine, mixed([None])), tmp_path)


def sharded(model, folder):
    tiny.load_base(model).save_pretrained(folder, max_shard_size="100KB")


def pickled(model, folder):
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    torch.save(load_file(model / "model.safetensors"), folder / "pytorch_model.bin")


def inside_a_vision_model(model, folder):
    text = json.loads((model / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    weights = {
        f"language_model.{name}": tensor for name, tensor in load_file(model / "model.safetensors").items()
    }
    save_file(weights | {"vision_tower.weight": torch.ones(3)}, folder / "model.safetensors")


@pytest.mark.parametrize("save", [sharded, pickled, inside_a_vision_model])
def test_other_forms_of_a_checkpoint_give_the_same_answer(tmp_path, save):
    kind, config = FAMILIES["gemma-3"]
    model = tiny.save_model(tmp_path / "plain", kind, **config)
    save(model, tmp_path)
    with running(tmp_path) as engine:
        (answer,) = generate(engine, mixed([None]))
    assert errors(answer, tiny.reference_for(answer, model)).max() < 1e-3


def test_a_mistral_config_with_layer_types_is_read_as_ministral(tmp_path):
    kind, config = FAMILIES["ministral"]
    file = tiny.save_model(tmp_path, kind, **config) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "mistral"}))
    assert [attention.window for attention in read_spec(tmp_path).attentions] == [0, 12]
    with running(tmp_path) as engine:
        tiny.assert_matches(generate(engine, mixed([None])), tmp_path)


def test_a_multimodal_models_own_config_decides_its_lm_head(tmp_path):
    """It unties the head, and transformers applies no soft cap to its logits."""
    model = tiny.save_model(tmp_path, "gemma3", head_dim=16, final_logit_softcapping=1.0)
    config, weights = model / "config.json", model / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    head = {"language_model.lm_head.weight": torch.randn(259, 72) * 0.1}
    save_file(load_file(weights) | head, weights, {"format": "pt"})
    with running(model) as engine:
        tiny.assert_matches(generate(engine, mixed([None])), model)


def test_a_missing_lm_head_names_the_fields_that_would_tie_it(tmp_path):
    model = tiny.save_model(tmp_path, "gemma3", head_dim=16)
    fields = json.loads((model / "config.json").read_text())
    fields["text_config"]["tie_word_embeddings"] = False
    (model / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ModelError, match=r"tie_word_embeddings to true .* text_config"):
        running(model)
