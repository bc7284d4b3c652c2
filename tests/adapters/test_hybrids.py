"""Adapters of Qwen3.5 and Gemma 4, in the forms that only those have."""

import pytest
import torch

from lorakeet.adapters.summary import check
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.edits import config, edited, renamed, tensors, with_tensor
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    kind, shape = FAMILIES["qwen3.5"]
    return tiny.save_model(tmp_path_factory.mktemp("qwen3.5"), kind, **shape)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("gemma4"), "gemma4_text", **FAMILIES["gemma-4-e2b"][1])


def assert_answers_as(folder, clean, model):
    with running(model) as engine:
        (answer,) = generate(engine, mixed([folder]))
    wanted = tiny.reference_logprobs(model, clean, answer.request.prompt + answer.tokens)
    assert errors(answer, wanted).max() < 1e-3
    assert errors(answer, tiny.reference_for(answer, model, with_adapter=False)).max() > 0.1


def test_an_adapter_of_the_text_model_alone_serves_on_the_published_model(qwen, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", qwen, target_modules=["q_proj", "in_proj_z", "in_proj_b"])
    text_only = edited(clean, tmp_path / "text", renamed(r"model\.language_model\.", "model."))
    assert_answers_as(text_only, clean, qwen)


def test_tinkers_separate_projections_give_the_answer_of_the_fused_one(qwen, tmp_path):
    whole, apart = tiny.save_split_qkv_adapter(tmp_path, qwen)
    assert_answers_as(apart, whole, qwen)


def test_a_projection_cannot_be_adapted_both_whole_and_in_parts(qwen, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", qwen, target_modules=["in_proj_qkv"])
    part = "base_model.model.model.language_model.layers.0.linear_attn.in_proj_k"
    added = {f"{part}.lora_A.weight": torch.ones(8, 72), f"{part}.lora_B.weight": torch.ones(24, 8)}
    both = edited(
        clean, tmp_path / "both", tensors(lambda saved: saved | added), config(target_modules=".*in_proj.*")
    )
    with pytest.raises(AdapterError, match="in_proj_qkv is adapted twice"):
        check(both, read_spec(qwen), torch.float32)


def test_a_trained_parameter_of_the_recurrence_is_refused_by_name(qwen, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", qwen, target_modules=["q_proj"], bias="all")
    trained = with_tensor("base_model.model.model.language_model.layers.0.linear_attn.dt_bias", torch.ones(6))
    folder = edited(clean, tmp_path / "trained", trained)
    with pytest.raises(AdapterError, match=r"linear_attn\.dt_bias"):
        check(folder, read_spec(qwen), torch.float32)


def test_lora_on_the_keys_of_a_layer_that_shares_them_is_skipped(gemma, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", gemma, target_modules=["k_proj"])
    idle = "base_model.model.model.layers.3.self_attn.k_proj"
    added = {f"{idle}.lora_A.weight": torch.ones(8, 72), f"{idle}.lora_B.weight": torch.ones(48, 8)}
    folder = edited(clean, tmp_path / "idle", tensors(lambda saved: saved | added))
    assert "2 tensors of keys and values" in check(folder, read_spec(gemma), torch.float32)["skipped"]


def test_added_tokens_are_refused_where_they_would_lack_per_layer_embeddings(gemma, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", gemma, target_modules=["q_proj"])
    grown = with_tensor("base_model.model.model.embed_tokens.weight", torch.ones(262, 72))
    folder = edited(clean, tmp_path / "grown", grown)
    with pytest.raises(AdapterError, match="per-layer embeddings"):
        check(folder, read_spec(gemma), torch.float32)
