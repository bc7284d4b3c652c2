"""Adapters that are served with a warning."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from lorakeet.adapters.match import read_adapter
from lorakeet.engine.messages import Load, Loaded
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.edits import config, edited, tensors, without
from tests.support.engine import drain, errors, generate, mixed, ref, running


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_model):
    return tiny.save_adapter(tmp_path_factory.mktemp("clean"), tiny_model)


def zeroed(part):
    return tensors(lambda saved: {name: tensor * (part not in name) for name, tensor in saved.items()})


@pytest.mark.parametrize(
    ("declared", "served", "warning"),
    [
        ("org/model", "org/model", None),
        ("Org/Model", "org/model", None),
        (None, "org/model", None),
        ("org/model-fp8", "org/model-fp8", None),
        ("/home/me/.cache/huggingface/hub/models--org--model/snapshots/abc", "org/model", None),
        ("/models/tiny/", "", None),
        ("org/Tiny", "", None),
        ("org/model-instruct", "org/model", "but this model is 'org/model'"),
        ("mirror/model", "org/model", None),
        ("/data/model", "org/model", None),
        ("org/Model-8B", "s3://models/model-8b/", None),
        (r"C:\models\other", "org/model", "only its shapes could be checked"),
        ("/checkpoints-fp8/other", "org/model", "only its shapes could be checked"),
        ("org/other", "", "only its shapes could be checked"),
        ("org/other", "pvc://models/model", "only its shapes could be checked"),
        ("unsloth/model-bnb-4bit", "org/model", "looks quantized"),
    ],
)
def test_a_declared_base_is_a_warning_unless_it_is_this_models_name(
    tiny_model, clean, tmp_path, declared, served, warning
):
    layout = Layout(replace(read_spec(tiny_model), folder=Path("/models/tiny")))
    folder = edited(clean, tmp_path / "adapter", config(base_model_name_or_path=declared))
    warnings = read_adapter(folder, layout, served).warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("served", "warns"),
    [("a/Model-FP8-dynamic", False), ("a/model-quantized.w4a16", False), ("a/model-Instruct-AWQ", True)],
)
def test_a_quantized_model_stands_in_for_its_original(tiny_model, clean, tmp_path, served, warns):
    folder = edited(clean, tmp_path / "adapter", config(base_model_name_or_path="org/model"))
    assert bool(read_adapter(folder, Layout(read_spec(tiny_model, "fp8")), served).warnings) == warns


def test_a_base_in_a_folder_is_known_by_the_name_in_its_config(tiny_model, clean, tmp_path):
    fields = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {"_name_or_path": "org/model"}))
    folder = edited(clean, tmp_path / "adapter", config(base_model_name_or_path="org/other"))
    (warning,) = read_adapter(folder, Layout(read_spec(tmp_path))).warnings
    assert "but this model is 'org/model'" in warning


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        (zeroed("lora_A"), "is zero everywhere"),
        (zeroed("layers.0"), None),
        (without("target_modules"), "PEFT would apply only those of its default targets"),
        (config(use_next_years_variant=True, switched_off=False), "ignores: 'use_next_years_variant'."),
        (config(unsloth_training_method="lora", lora_B_layout="rank_major"), None),
    ],
)
def test_zero_factors_and_unknown_or_missing_fields_are_warnings(tiny_model, clean, tmp_path, edit, warning):
    warnings = read_adapter(edited(clean, tmp_path / "adapter", edit), Layout(read_spec(tiny_model))).warnings
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_the_engine_serves_an_untrained_adapter_of_another_base_and_reports_both(tiny_model, clean, tmp_path):
    folder = edited(
        clean, tmp_path / "adapter", zeroed("lora_B"), config(base_model_name_or_path="org/other")
    )
    with running(tiny_model, model_name="org/model") as engine:
        engine.send(Load(0, ref(folder)))
        (loaded,) = (event for event in drain(engine) if isinstance(event, Loaded))
        (answer,) = generate(engine, mixed([folder]))
    untrained, other_base = loaded.info.warnings
    assert "is zero everywhere" in untrained
    assert "'org/other' as its base, but this model is 'org/model'" in other_base
    assert errors(answer, tiny.reference_for(answer, tiny_model)).max() < 1e-3
