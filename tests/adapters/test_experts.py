"""Adapters of experts: as PEFT saves them for fused parameters, and as it did for a module each."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.adapters.summary import check
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.edits import config, edited, tensors
from tests.support.engine import errors, generate, mixed, running
from tests.support.families import FAMILIES

UP, DOWN, ROUTER = "mlp.experts.gate_up_proj", "mlp.experts.down_proj", "mlp.gate.weight"


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek"])
def test_any_choice_of_target_parameters_gives_pefts_answer(tmp_path, family):
    kind, shape = FAMILIES[family]
    model = tiny.save_model(tmp_path, kind, **shape | {"routed_scaling_factor": 8.0})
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


@pytest.mark.parametrize(
    ("family", "router"),
    [("qwen3.5-moe", ROUTER), ("gemma-4-moe", "router.proj.weight"), ("gpt-oss", "mlp.router.weight")],
)
def test_fused_experts_of_other_names_and_layouts_give_pefts_answer(tmp_path, family, router):
    """gpt-oss's down_proj is square, and stored with its inputs first."""
    kind, shape = FAMILIES[family]
    model = tiny.save_model(tmp_path, kind, **shape)
    forms = [["experts.gate_up_proj", "experts.down_proj", router], ["experts.down_proj"]]
    folders = [
        tiny.save_adapter(model / str(rank), model, rank=rank, target_modules=[], target_parameters=form)
        for rank, form in zip((11, 3), forms, strict=True)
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
        json.dumps(
            {"peft_type": "LORA", "r": 5, "lora_alpha": 10, "target_modules": ["w1", "w2", "w3"]} | fields
        )
    )
    return changes


def test_an_adapter_with_a_module_for_each_expert_gives_the_merged_models_answer(tmp_path):
    kind, shape = FAMILIES["mixtral"]
    model, merged = (tiny.save_model(tmp_path / name, kind, **shape) for name in ("base", "merged"))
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


EXPERTS = FAMILIES["qwen3-moe"][1]["num_experts"]


def grouped_by_expert(only=""):
    """As Unsloth has saved it: each expert's columns of lora_B are adjacent."""

    def change(name, tensor):
        if f"{only}.lora_B" not in name:
            return tensor
        return tensor.unflatten(1, (-1, EXPERTS)).transpose(1, 2).flatten(1)

    return tensors(lambda saved: {name: change(name, tensor) for name, tensor in saved.items()})


@tensors
def transposed(saved):
    """As PEFT 0.18 saves the same update: each expert's A is its B transposed, and the reverse."""
    changed = {}
    for a_name in (name for name in saved if "lora_A" in name):
        b_name = a_name.replace("lora_A", "lora_B")
        changed[a_name] = saved[b_name].unflatten(1, (-1, EXPERTS)).permute(2, 1, 0).flatten(0, 1)
        changed[b_name] = saved[a_name].unflatten(0, (EXPERTS, -1)).permute(2, 1, 0).flatten(1)
    return changed


@pytest.fixture(scope="module", params=[20, 36, 72], ids=["oblong", "square gate_up", "square down"])
def moe(request, tmp_path_factory):
    kind, shape = FAMILIES["qwen3-moe"]
    return tiny.save_model(
        tmp_path_factory.mktemp("moe"), kind, **shape | {"moe_intermediate_size": request.param}
    )


@pytest.mark.parametrize("parameters", [[UP, DOWN], [UP], [DOWN]], ids=["both", "gate_up", "down"])
def test_each_trainers_layout_of_fused_experts_gives_its_answer(moe, tmp_path, parameters):
    clean = tiny.save_adapter(
        tmp_path / "clean", moe, rank=3, target_modules=[], target_parameters=parameters
    )
    marker, old_peft = {"lora_B_layout": "grouped_by_expert"}, config(peft_version="0.18.1")
    variants = [
        [config(lora_B_layout="rank_major")],
        [grouped_by_expert(), config(**marker)],
        [grouped_by_expert(), config(auto_mapping=marker)],
        [transposed, old_peft],
        [transposed, old_peft, grouped_by_expert(), config(**marker)],
    ]
    if len(parameters) == 2:
        by_parameter = {"gate_up_proj": marker, "down_proj": {"lora_B_layout": "rank_major"}}
        variants += [
            [grouped_by_expert("base_layer"), config(unsloth_fused_expert_lora={"parameters": by_parameter})],
            [transposed],  # The parameter that is not square shows it.
        ]
    folders = [edited(clean, tmp_path / str(index), *edits) for index, edits in enumerate(variants)]
    with running(moe) as engine:
        answers = generate(engine, mixed([clean, *folders], (20,)))
    tiny.assert_matches(answers[:1], moe)
    for answer in answers[1:]:
        wanted = tiny.reference_logprobs(moe, clean, answer.request.prompt + answer.tokens)
        assert errors(answer, wanted).max() < 1e-3, answer.request.adapter


def test_unsloths_experts_get_a_warning_only_if_their_layout_is_unmarked(tmp_path):
    kind, shape = FAMILIES["qwen3-moe"]
    model = tiny.save_model(tmp_path / "model", kind, **shape)
    clean = tiny.save_adapter(tmp_path / "clean", model, target_modules=[], target_parameters=[UP, DOWN])
    unsloth = config(auto_mapping={"unsloth_fixed": True})

    def report(name, *edits):
        return check(edited(clean, tmp_path / name, *edits), read_spec(model), torch.float32)

    assert '"lora_B_layout": "grouped_by_expert"' in report("unmarked", unsloth)["warning"]
    assert "warning" not in report("marked", unsloth, config(lora_B_layout="rank_major"))
    assert "warning" not in report("from peft")
    with pytest.raises(AdapterError, match="lora_B_layout is 'mixed'"):
        report("mixed", config(lora_B_layout="mixed"))
    with pytest.raises(AdapterError, match="down_proj, which PEFT would ignore"):
        report("narrowed", config(target_parameters=[UP]))


def test_an_edited_lora_alpha_reaches_the_experts_of_an_all_linear_adapter_as_in_peft(tmp_path):
    kind, shape = FAMILIES["qwen3-moe"]
    model = tiny.save_model(tmp_path / "model", kind, **shape)
    folder = edited(tiny.save_adapter(tmp_path / "saved", model), tmp_path / "edited", config(lora_alpha=4))
    with running(model) as engine:
        tiny.assert_matches(generate(engine, mixed([folder])), model)
