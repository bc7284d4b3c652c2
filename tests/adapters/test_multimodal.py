"""Adapters of Gemma 3's larger models, whose text model lies beside a vision tower."""

import pytest
import torch

from lorakeet.adapters.summary import check
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.edits import config, edited, renamed
from tests.support.engine import errors, generate, mixed, running

QV = {"target_modules": ["q_proj", "v_proj"]}
OLD_NAMES = renamed(r"model\.language_model\.", "language_model.model.")
"""As transformers named the modules before 4.52."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("gemma3"), "gemma3", head_dim=16)


def test_adapters_that_touch_the_vision_tower_or_name_the_wrapper_give_pefts_answer(model, tmp_path):
    forms = [
        QV,
        {"use_dora": True, "bias": "all"},
        QV | {"modules_to_save": ["model.language_model.embed_tokens", "multi_modal_projector"]},
        QV | {"modules_to_save": ["model.embed_tokens"]},  # From PEFT 0.22 this matches nothing.
        QV | {"trainable_token_indices": {"language_model.embed_tokens": list(range(200))}},
        QV | {"alpha_pattern": {"^model.layers.0.*": 1, "^model.language_model.layers.1.*": 40}},
    ]
    folders = [
        tiny.save_adapter(tmp_path / str(seed), model, seed=seed, **form) for seed, form in enumerate(forms)
    ]
    with running(model) as engine:
        tiny.assert_matches(generate(engine, mixed(folders, (30,))), model)


def test_an_adapter_with_transformers_old_names_gives_its_trainers_answer(model, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", model, **QV, modules_to_save=["embed_tokens"])
    old_config = config(
        target_modules=r"language_model\.model\..*[qv]_proj",
        modules_to_save=["language_model.model.embed_tokens"],
    )
    with running(model) as engine:
        (answer,) = generate(engine, mixed([edited(clean, tmp_path / "old", OLD_NAMES, old_config)]))
    wanted = tiny.reference_logprobs(model, clean, answer.request.prompt + answer.tokens)
    assert errors(answer, wanted).max() < 1e-3

    ambiguous = edited(
        clean, tmp_path / "ambiguous", OLD_NAMES, config(alpha_pattern={"^language_model.*": 1})
    )
    with pytest.raises(AdapterError, match="alpha_pattern gives the two names different values"):
        check(ambiguous, read_spec(model), torch.float32)


def test_an_older_pefts_match_inside_a_word_unties_the_saved_embedding(model, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", model, **QV, modules_to_save=["embed_tokens"])
    old = edited(
        clean, tmp_path / "old", config(modules_to_save=["model.embed_tokens"], peft_version="0.19.1")
    )
    with running(model) as engine:
        (answer,) = generate(engine, mixed([old]))
    wanted = tiny.reference_logprobs(model, clean, answer.request.prompt + answer.tokens)
    assert errors(answer, wanted).max() < 1e-3


def test_an_adapter_of_the_vision_tower_alone_is_refused(model, tmp_path):
    folder = tiny.save_adapter(tmp_path, model, target_modules=".*vision_tower.*q_proj")
    with pytest.raises(AdapterError, match="only tensors of vision_tower, which text never runs"):
        check(folder, read_spec(model), torch.float32)


def test_tied_layers_that_were_trained_apart_must_be_in_modules_to_save(model, tmp_path):
    clean = tiny.save_adapter(tmp_path / "clean", model, **QV, modules_to_save=["embed_tokens", "lm_head"])
    undeclared = edited(clean, tmp_path / "undeclared", config(modules_to_save=None))
    with pytest.raises(AdapterError, match="differ, but the base model ties them"):
        check(undeclared, read_spec(model), torch.float32)
