"""Adapters of experts: as PEFT saves them for fused parameters, and as it did for a module each."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.adapters.summary import check
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES

UP, DOWN, ROUTER = "mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek"])
def test_any_choice_of_target_parameters_gives_pefts_answer(tmp_path, family):
    kind, config = FAMILIES[family]
    model = tiny.save_model(tmp_path, kind, **config | {"routed_scaling_factor": 8.0})
    forms = [
        {"target_parameters": [UP, DOWN], "rank": 3, "use_rslora": True},
        {"target_parameters": [UP]},
        {"target_parameters": [DOWN], "rank": 20},
        {"target_parameters": [ROUTER]},
        {"target_parameters": [UP, DOWN], "rank_pattern": {"experts.down_proj": 2}},
    ]
    folders = [
        tiny.save_adapter(model / str(seed), model, seed=seed, target_modules=[], **form)
        for seed, form in enumerate(forms)
    ]
    with running(model) as engine:
        tiny.assert_matches(generate(engine, mixed(folders, (37, 20))), model)


def by_module(folder, **fields):
    """Mixtral's own spelling, for two experts of the first layer. Returns each weight's change."""
    torch.manual_seed(0)
    saved, changes = {}, {}
    for expert in 0, 3:
        for name, (outputs, inputs) in {"w1": (104, 72), "w3": (104, 72), "w2": (72, 104)}.items():
            module = f"model.layers.0.block_sparse_moe.experts.{expert}.{name}"
            a, b = torch.randn(5, inputs) * 0.1, torch.randn(outputs, 5) * 0.2
            saved |= {
                f"base_model.model.{module}.lora_A.weight": a,
                f"base_model.model.{module}.lora_B.weight": b,
            }
            if fields.get("use_dora"):
                saved[f"base_model.model.{module}.lora_magnitude_vector"] = torch.ones(outputs)
            changes[f"{module}.weight"] = 2 * b @ a
    folder.mkdir()
    save_file(saved, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 5, "lora_alpha": 10} | fields)
    )
    return changes


def test_an_adapter_with_a_module_for_each_expert_gives_the_merged_models_answer(tmp_path):
    kind, config = FAMILIES["mixtral"]
    model, merged = (tiny.save_model(tmp_path / name, kind, **config) for name in ("base", "merged"))
    weights = load_file(model / "model.safetensors")
    for name, change in by_module(tmp_path / "adapter").items():
        weights[name] = weights[name] + change
    save_file(weights, merged / "model.safetensors", {"format": "pt"})
    with running(model) as engine:
        (answer,) = generate(engine, mixed([tmp_path / "adapter"]))
    assert errors(answer, tiny.reference_for(answer, merged, with_adapter=False)).max() < 1e-3
    assert errors(answer, tiny.reference_for(answer, model, with_adapter=False)).max() > 0.1

    by_module(tmp_path / "dora", use_dora=True)
    with pytest.raises(AdapterError, match="routed expert, where use_dora"):
        check(tmp_path / "dora", read_spec(model), torch.float32)
