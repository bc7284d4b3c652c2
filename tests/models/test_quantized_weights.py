"""Each rank's shards of a quantized checkpoint, against the same shards of its dequantized weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.engine.budget import plan
from lorakeet.engine.config import EngineConfig
from lorakeet.kernels.quantized import FP8, Fp8Weight, Int4Weight, MixedWeight, dequantize
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.quantization import repack
from lorakeet.models.spec import read_spec
from lorakeet.models.weights import Checkpoint, RandomWeights, unquantized_modules
from tests.support import checkpoints, tiny
from tests.support.checkpoints import FORMATS, MXFP4, SHAPE, save_quantized
from tests.support.families import FAMILIES

CPU = torch.device("cpu")


def load(folder, tp_rank=0, tp_size=1, quantization=None, dtype=torch.float32):
    spec = read_spec(folder, quantization)
    return load_decoder(Layout(spec, tp_rank, tp_size), Checkpoint(folder, spec), 16, dtype, CPU)


def weight_of(model, role, layer=0):
    return model.linears[model.layout.stacks[layer, role].entry].weight


def held_bytes(model):
    return (
        model.embedding.nbytes
        + model.lm_head.nbytes
        + sum(one.weight.nbytes for one in model.linears.values())
    )


def assert_same_shards(quantized, dequantized, tp_sizes=(1, 2), quantization=None):
    for tp_size in tp_sizes:
        for tp_rank in range(tp_size):
            model, plain = (
                load(quantized, tp_rank, tp_size, quantization),
                load(dequantized, tp_rank, tp_size),
            )
            for entry, linear in model.linears.items():
                wanted = plain.linears[entry]
                torch.testing.assert_close(
                    dequantize(linear.weight, torch.float32), wanted.weight, atol=1e-6, rtol=0
                )
                torch.testing.assert_close(linear.bias, wanted.bias)
                assert all(
                    tensor.is_contiguous() for tensor in getattr(linear.weight, "tensors", {}).values()
                )
    return load(quantized, quantization=quantization)


def save_family(folder, family, **changes):
    kind, config = FAMILIES[family]
    return tiny.save_model(folder / "original", kind, **config | changes)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save_model(
        tmp_path_factory.mktemp("llama"), **SHAPE, num_hidden_layers=1, attention_bias=True
    )


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_loads_as_its_dequantized_weights_and_takes_what_was_budgeted(
    tmp_path, llama, name, monkeypatch
):
    monkeypatch.setattr(repack, "_CHUNK_SIZE", 99 * 192)
    quantized, dequantized = save_quantized(tmp_path, llama, FORMATS[name])
    model = assert_same_shards(quantized, dequantized)
    assert not any(isinstance(linear.weight, torch.Tensor | MixedWeight) for linear in model.linears.values())
    assert held_bytes(model) == pytest.approx(model.layout.weight_bytes(torch.float32), rel=0.01)
    shard = load(quantized, 1, 2)
    assert 0.9 < held_bytes(shard) / shard.layout.weight_bytes(torch.float32) < 1.01


@pytest.mark.parametrize(
    "name", ["fp8 block", "compressed int4", "awq", "gptq in activation order", "nf4 nested"]
)
def test_weights_take_at_most_5_percent_more_than_their_files(tmp_path, llama, name):
    quantized, _ = save_quantized(tmp_path, llama, FORMATS[name])
    files = sum(t.nbytes for key, t in load_file(quantized / "model.safetensors").items() if "_proj" in key)
    linears = load(quantized, dtype=torch.bfloat16).linears.values()
    assert sum(linear.weight.nbytes for linear in linears) < 1.05 * files


ODD_FORMATS = ["fp8 block", "awq", "gptq in activation order", "nf4 nested"]


@pytest.mark.parametrize("family", ["phi-3", "mixtral", "deepseek", "qwen3.5-moe", "gemma-4-e2b"])
def test_fused_projections_experts_and_sizes_that_fill_no_group_load_in_each_layout(tmp_path, family):
    model = save_family(tmp_path, family)
    for name in ODD_FORMATS:
        loaded = assert_same_shards(
            *save_quantized(tmp_path / name, model, FORMATS[name], skip="expert_gate")
        )
        for stack in loaded.layout.stacks.values():
            assert isinstance(loaded.linears[stack.entry].weight, torch.Tensor) != stack.quantizable


def test_mxfp4_experts_load_as_transformers_dequantizes_them_even_where_shards_divide_a_group(tmp_path):
    model = save_family(tmp_path, "gpt-oss", hidden_size=64, intermediate_size=96)
    loaded = assert_same_shards(*save_quantized(tmp_path, model, MXFP4), tp_sizes=(1, 2, 4))
    assert weight_of(loaded, "experts_up").values.nbytes == 5 * 2 * 96 * 64 // 2
    assert held_bytes(loaded) == loaded.layout.weight_bytes(torch.float32)


def test_fp8_experts_may_be_fused_in_the_checkpoint(tmp_path):
    model = save_family(tmp_path, "qwen3-moe", moe_intermediate_size=32)
    apart, dequantized = save_quantized(tmp_path, model, form := checkpoints.fp8([16, 16]))
    tensors, prefix = load_file(apart / "model.safetensors"), "model.layers.1.mlp.experts"
    for fused, roles in ("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"]):
        for suffix, parameter in ("", "weight"), ("_scale_inv", "weight_scale_inv"):
            each = [
                [tensors.pop(f"{prefix}.{i}.{role}_proj.{parameter}") for role in roles] for i in range(7)
            ]
            tensors[f"{prefix}.{fused}{suffix}"] = torch.stack([torch.cat(parts) for parts in each])
    fused = checkpoints.save(tmp_path / "fused", model, tensors, quantization_config=form.config)
    assert weight_of(assert_same_shards(fused, dequantized), "experts_up", 1).rows_per_scale == 16


def test_the_files_decide_which_modules_are_unquantized_and_the_budget_follows_them(tmp_path):
    model = save_family(tmp_path, "qwen3.5")
    quantized, dequantized = save_quantized(
        tmp_path, model, FORMATS["fp8 block"], skip=r"in_proj_[ab]|\.1\.mlp"
    )
    loaded = assert_same_shards(quantized, dequantized)
    assert [type(piece) for piece in weight_of(loaded, "qkv").pieces] == [Fp8Weight, torch.Tensor]
    assert isinstance(weight_of(loaded, "up", 1), torch.Tensor)
    budgeted = plan(EngineConfig(model=str(quantized), device="cpu"))[1].weight_bytes
    assert budgeted == pytest.approx(held_bytes(loaded), rel=0.01)
    assert loaded.layout.weight_bytes(torch.float32) < 0.9 * budgeted


@pytest.mark.parametrize(
    ("form", "ignored"),
    [
        ("fp8 block", {"modules_to_not_convert": ["model.language_model.layers.1.mlp", "*.in_proj_[ab]"]}),
        ("awq", {"modules_to_not_convert": ["in_proj_a", "in_proj_b", "layers.1.mlp"]}),
        ("gptq", {"dynamic": {"-:.*in_proj_[ab]": {}, r"-:model\.language_model\.layers\.1\.mlp": {}}}),
        ("compressed fp8 channel", {"ignore": ["lm_head", "re:.*in_proj_[ab]$", r"re:.*\.1\.mlp"]}),
    ],
)
def test_before_the_download_the_config_says_which_modules_are_unquantized(tmp_path, form, ignored):
    kind, text = FAMILIES["qwen3.5"]
    config = {"model_type": kind, "text_config": tiny.SHAPE | text}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": FORMATS[form].config | ignored})
    )
    spec = read_spec(tmp_path)
    assert unquantized_modules(tmp_path, spec) is None
    left = {name for name in Layout(spec).shapes if not spec.quantization.declared_scheme_of(name)}
    assert left == {f"model.layers.1.mlp.{role}_proj" for role in ("gate", "up", "down")} | {
        f"model.layers.{layer}.linear_attn.in_proj_{gate}" for layer in (0, 2) for gate in "ab"
    }


def test_modules_of_one_checkpoint_may_have_different_schemes(tmp_path, llama):
    int4, fp8 = FORMATS["compressed int4"], FORMATS["compressed fp8 block"]
    groups = {
        "a": int4.config["config_groups"]["group_0"],
        "b": fp8.config["config_groups"]["group_0"]
        | {"targets": ["re:.*down_proj", "model.layers.0.self_attn.q_proj"]},
    }
    form = int4._replace(config=int4.config | {"config_groups": groups, "format": "mixed-precision"})
    model = assert_same_shards(*save_quantized(tmp_path, llama, form, others={"(q|down)_proj": fp8.quantize}))
    assert [type(piece) for piece in weight_of(model, "qkv").pieces] == [Fp8Weight, Int4Weight]
    assert not weight_of(model, "down").quantize_activations

    form = FORMATS["gptq"]._replace(
        config=FORMATS["gptq"].config | {"dynamic": {"+:.*down": {"group_size": 32}}}
    )
    saved = save_quantized(tmp_path / "gptq", llama, form, others={"down": checkpoints.gptq(32).quantize})
    assert weight_of(assert_same_shards(*saved), "down").group_size == 32


def test_merged_modules_may_differ_in_activation_order(tmp_path, caplog):
    form = checkpoints.gptq(8, desc_act=True, shared_order=False)
    model = assert_same_shards(*save_quantized(tmp_path, save_family(tmp_path, "mixtral"), form))
    assert len(weight_of(model, "qkv").pieces) == 3
    assert weight_of(model, "experts_down").input_order.shape == (5, 104)
    assert isinstance(weight_of(model, "experts_up"), torch.Tensor)
    assert "differ in format" in caplog.text


def test_warm_up_reaches_the_first_layer_of_each_format(tmp_path):
    model = tiny.save_model(tmp_path / "original", num_hidden_layers=5)
    quantized, dequantized = save_quantized(tmp_path, model, FORMATS["awq"], skip=r"layers\.[012]\.")
    assert [len(load(one).truncated_for_warmup().layers) for one in (dequantized, quantized)] == [2, 5]


@pytest.mark.parametrize("family", ["phi-3", "gpt-oss"])
def test_fp8_at_load_rounds_each_row_by_its_largest_weight_on_any_number_of_ranks(tmp_path, family):
    model = save_family(tmp_path, family)
    whole, plain, halves = (
        load(model, quantization="fp8"),
        load(model),
        [load(model, r, 2, "fp8") for r in (0, 1)],
    )
    for (_, role), stack in whole.layout.stacks.items():
        weight, wanted = whole.linears[stack.entry].weight, plain.linears[stack.entry].weight
        if role != "router":
            scales = wanted.abs().amax(-1, keepdim=True) / 448
            wanted = (wanted / scales).to(FP8).float() * scales
            assert weight.values.dtype == FP8
        assert torch.equal(dequantize(weight, torch.float32), wanted)
        if role.endswith("down"):
            shards = [dequantize(half.linears[stack.entry].weight, torch.float32) for half in halves]
            assert torch.equal(torch.cat(shards, -1), wanted)
    assert held_bytes(whole) == whole.layout.weight_bytes(torch.float32)


@pytest.mark.parametrize("name", [*ODD_FORMATS, "mxfp4"])
def test_random_weights_take_the_format_of_the_config_and_keep_activations_near_one(tmp_path, name):
    kind, config = FAMILIES["gpt-oss"]
    config = tiny.SHAPE | config | SHAPE | {"quantization_config": FORMATS.get(name, MXFP4).config}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": kind}))
    layout = Layout(read_spec(tmp_path), 1, 2)
    real, meta = (
        weight_of(
            load_decoder(layout, RandomWeights(), 16, torch.bfloat16, torch.device(device)), "experts_up"
        )
        for device in ("cpu", "meta")
    )
    assert real.format == meta.format
    assert 0.5 < real.dequantize(torch.float32).norm(dim=-1).mean() < 2
