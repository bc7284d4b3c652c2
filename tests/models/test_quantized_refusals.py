"""Quantization that cannot be served, and damaged quantized checkpoints."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from lorakeet.common.errors import ModelError
from lorakeet.engine.budget import plan
from lorakeet.engine.config import EngineConfig
from lorakeet.kernels.quantized import FP8
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.spec import read_spec
from lorakeet.models.weights import Checkpoint
from tests.support import checkpoints, tiny
from tests.support.checkpoints import FORMATS, MXFP4, save_quantized
from tests.support.families import FAMILIES

AWQ, GPTQ, NF4, INT4 = (FORMATS[name].config for name in ("awq", "gptq", "nf4", "compressed int4"))


def compressed(layout, targets=("Linear",), activations=None, **weights):
    group = {"targets": targets, "weights": weights, "input_activations": activations}
    return INT4 | {"format": layout, "config_groups": {"group_0": group}}


def plan_for(folder, fields, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | tiny.SHAPE | fields))
    return plan(EngineConfig(model=str(folder), device="cpu", **settings))


REFUSED = {
    "'modelopt'": {"quant_method": "modelopt"},
    "'none'": {"bits": 4},
    "e5m2": {"quant_method": "fp8", "fmt": "e5m2"},
    "experts in fp4": {"quant_method": "fp8", "expert_dtype": "fp4"},
    "weight_block_size": {"quant_method": "fp8", "weight_block_size": [0, 128]},
    "8-bit awq": AWQ | {"bits": 8},
    "GEMV version": AWQ | {"version": "GEMV"},
    "without zero points": AWQ | {"zero_point": False},
    "3-bit gptq": GPTQ | {"bits": 3},
    "8-bit gptq": GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}},
    "marlin format": GPTQ | {"checkpoint_format": "marlin"},
    "packed in int16": GPTQ | {"pack_dtype": "int16"},
    "hadamard": GPTQ | {"rotation": "hadamard"},
    "its lm_head": GPTQ | {"lm_head": True},
    "is not valid": GPTQ | {"dynamic": {"-:(": {}}},
    "bitsandbytes' fp4": NF4 | {"bnb_4bit_quant_type": "fp4"},
    "bitsandbytes' int8": {"load_in_4bit": False, "load_in_8bit": True},
    "int-quantized.*int8 weights": compressed("int-quantized", num_bits=8, strategy="channel"),
    "nvfp4": compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group"),
    "mxfp8": compressed("mxfp8-quantized", type="float", group_size=32),
    "asymmetric float8": compressed("float-quantized", type="float", symmetric=False),
    "int8 activations": compressed("pack-quantized", activations={"num_bits": 8}, num_bits=4, group_size=8),
    "its embedding": compressed("pack-quantized", ["Embedding"], num_bits=4, group_size=8),
    "lm_head is quantized": INT4 | {"ignore": []},
    "sparse-24-bitmask": INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transforms": INT4 | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
    "no weights": INT4 | {"config_groups": {}},
    "Expected `object`": "fp8",
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_scheme_is_refused_by_name_from_the_config_alone(tmp_path, reason):
    with pytest.raises(ModelError, match=reason):
        plan_for(tmp_path, {"quantization_config": REFUSED[reason]})


def test_mlx_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match="MLX"):
        plan_for(tmp_path, dict.fromkeys(["quantization", "quantization_config"], {"bits": 4}))  # noqa: RUF024


def test_fp8_at_load_is_refused_for_a_4_bit_checkpoint_and_changes_nothing_for_an_fp8_one(tmp_path):
    with pytest.raises(ModelError, match="already INT4 in groups of 64"):
        plan_for(tmp_path, {"quantization_config": AWQ}, quantization="fp8")
    layout, _ = plan_for(tmp_path, {"quantization_config": FORMATS["fp8 block"].config}, quantization="fp8")
    assert str(layout.spec.quantization) == "FP8 in blocks of 128 x 128 (fp8)"


def test_a_70b_model_fits_80_gb_in_4_bits_and_not_in_16(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8}
    settings = {"dtype": "bfloat16", "memory_limit_bytes": 80 * 10**9}
    with pytest.raises(ModelError, match=r"does not fit.*--quantization fp8"):
        plan_for(tmp_path, shape, **settings)
    _, budget = plan_for(tmp_path, shape | {"quantization_config": checkpoints.awq(128).config}, **settings)
    assert budget.weight_bytes == pytest.approx(40e9, rel=0.01)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    kind, config = FAMILIES["gpt-oss"]
    sizes = {"hidden_size": 96, "intermediate_size": 64}
    return (
        tiny.save_model(tmp_path_factory.mktemp("llama"), **sizes, num_hidden_layers=1),
        tiny.save_model(tmp_path_factory.mktemp("gpt-oss"), kind, **config | sizes),
    )


def load_edited(folder, model, form, suffix, edit, dtype=torch.float32):
    name = "model.layers.0.mlp." + ("experts.down_proj_" if form is MXFP4 else "down_proj.") + suffix
    quantized, _ = save_quantized(folder, model, form)
    tensors = load_file(quantized / "model.safetensors")
    if (edited := edit(tensors.pop(name, None))) is not None:
        tensors[name] = edited
    spec = read_spec(edited := checkpoints.save(folder / "edited", quantized, tensors))
    return load_decoder(Layout(spec), Checkpoint(edited, spec), 16, dtype, torch.device("cpu"))


def with_last(value):
    def edit(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return edit


SCALES = {
    "fp8 tensor": "weight_scale",
    "fp8 block": "weight_scale_inv",
    "compressed fp8 channel": "weight_scale",
    "compressed int4": "weight_scale",
    "awq": "scales",
    "gptq": "scales",
    "nf4": "weight.absmax",
    "nf4 nested": "weight.nested_absmax",
    "mxfp4": "scales",
}


@pytest.mark.parametrize("name", SCALES)
def test_scales_that_are_missing_misshapen_or_not_finite_are_an_error(tmp_path, originals, name):
    model, form = originals[name == "mxfp4"], FORMATS.get(name, MXFP4)
    damage = {
        "have no": lambda _: None,
        r"is \[": lambda scales: torch.stack([scales, scales], -1),
        "holds NaN": with_last(255 if name == "mxfp4" else math.inf),
    }
    if name == "mxfp4":
        damage[r"above 2 \*\* 32"] = with_last(160)
    for index, (reason, edit) in enumerate(damage.items()):
        with pytest.raises(ModelError, match=reason) as error:
            load_edited(tmp_path / str(index), model, form, SCALES[name], edit)
        assert f"down_proj.{SCALES[name]}" in str(error.value)


@pytest.mark.parametrize(
    ("name", "suffix", "edit", "reason"),
    [
        ("fp8 block", "weight", with_last(math.nan), "weight holds NaN"),
        ("fp8 block", "weight", lambda weight: weight.float().to(torch.float8_e5m2), f"calls for {FP8}"),
        (
            "fp8 block",
            "weight",
            lambda weight: weight.float(),
            "weight_scale_inv, which its config.json has no",
        ),
        ("fp8 tensor", "input_scale", with_last(math.nan), "input_scale holds NaN"),
        ("compressed int4", "weight_shape", with_last(63), r"weight_shape is \[96, 63\]"),
        ("compressed int4", "weight_zero_point", lambda _: torch.ones(96, 2), "weight_zero_point, which"),
        ("compressed int4", "weight_scale", with_last(1e6), "too large for torch.float16"),
        ("awq", "qzeros", lambda _: None, "have no .*qzeros"),
        ("gptq in activation order", "g_idx", lambda _: None, "have no .*g_idx"),
        ("gptq", "g_idx", with_last(1), "names a group"),
        ("gptq", "bias", lambda _: torch.ones(96), "down_proj.bias, which"),
        ("nf4", "weight", lambda weight: weight[1:], "has 3,071 bytes"),
        ("nf4", "weight.quant_map", with_last(2), "is not NF4's"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", with_last(0), "cannot be read"),
    ],
)
def test_other_damage_is_named(tmp_path, originals, name, suffix, edit, reason):
    with pytest.raises(ModelError, match=reason):
        load_edited(tmp_path, originals[0], FORMATS[name], suffix, edit, torch.float16)


@pytest.mark.parametrize(
    ("name", "suffix", "edit"),
    [
        ("gptq", "bias", lambda _: torch.zeros(96)),
        ("gptq", "g_idx", lambda _: None),
        ("compressed int4", "weight_g_idx", lambda _: torch.full((64,), -1)),
        ("nf4", "weight", lambda weight: weight.view(-1, 2).view(torch.bfloat16)),
    ],
)
def test_what_some_quantizers_save_differently_gives_the_same_weights(
    tmp_path, originals, name, suffix, edit
):
    edited, unedited = (
        load_edited(tmp_path / str(index), originals[0], FORMATS[name], suffix, one).layers[0].mlp.down_proj
        for index, one in enumerate([edit, lambda tensor: tensor])
    )
    assert torch.equal(edited.weight.dequantize(torch.float32), unedited.weight.dequantize(torch.float32))
