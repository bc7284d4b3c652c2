"""Files that differ harmlessly give one answer. Any other difference is refused by name."""

import re
import shutil

import pytest
import torch

from lorakeet.adapters import patterns, writer
from lorakeet.adapters.summary import check
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.edits import (
    CONFIG,
    WEIGHTS,
    config,
    edited,
    pickled,
    renamed,
    rewritten,
    tensors,
    with_tensor,
    without,
)
from tests.support.engine import errors, generate, mixed, running

Q = "base_model.model.model.layers.0.self_attn.q_proj"
LINEARS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]

HARMLESS = {
    "float16": tensors(lambda saved: {name: tensor.half() for name, tensor in saved.items()}),
    "bfloat16": tensors(lambda saved: {name: tensor.bfloat16() for name, tensor in saved.items()}),
    "mixed types": tensors(
        lambda saved: {n: tensor.half() if "_A" in n else tensor for n, tensor in saved.items()}
    ),
    "bin": pickled(),
    "old bin": pickled(_use_new_zipfile_serialization=False),
    "no prefix": renamed(r"^base_model\.model\.", ""),
    "default in the keys": renamed(r"\.weight$", ".default.weight"),
    "unknown null keys": config(something_new=None, use_something=False),
    "unknown keys": config(use_next_years_variant=True, notes={"run": 5}),
    "unsloth": config(unsloth_training_method="lora", unsloth_load_in_4bit=True, lora_B_layout="rank_major"),
    "biases that the model lacks": config(bias="all"),
    "qalora, which needs GPTQ": config(use_qalora=True),
    "no target_modules": without("target_modules"),
    "all-linear": config(target_modules="all-linear"),
    "all-linear in a list": config(target_modules=["all-linear"]),
    "a regex as a list of characters": config(target_modules=list(".*_proj")),
    "many repeat counts that do not nest": config(target_modules=r".*_proj" + r"|\d{3}" * 20),
    "a version as a number": config(peft_version=0.18),
    "untargeted factors that are zero": tensors(
        lambda saved: (
            saved | {"lm_head.lora_A.weight": torch.ones(4, 72), "lm_head.lora_B.weight": torch.zeros(259, 4)}
        )
    ),
    "fsdp around peft's inner model": renamed(r"^base_model\.", r"\g<0>_fsdp_wrapped_module."),
    "inside a model with a value head": renamed("^", "pretrained_model."),
    "another adapter name": renamed(r"\.weight$", ".policy.weight"),
    "compiled": renamed("^", "_orig_mod."),
    "compiled first": renamed(r"^base_model\.model\.", r"\g<0>_orig_mod."),
    "ddp": renamed("^", "module."),
    "wrapped twice": renamed("^", "base_model.model."),
    "fsdp": renamed(r"(layers\.\d|lora_.)\.", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module."),
    "a value head": with_tensor("v_head.summary.weight", torch.ones(1, 72)),
    "bin with strides": pickled(lambda saved: {name: own.T.contiguous().T for name, own in saved.items()}),
    "bin with offsets": pickled(
        lambda saved: {n: torch.cat([-own, own])[len(own) :] for n, own in saved.items()}
    ),
    "null patterns": config(rank_pattern=None, alpha_pattern=None),
    "a quantized base": config(base_model_name_or_path="someone/model-bnb-4bit"),
    "a byte order mark": rewritten(CONFIG, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
    "optimizer state": lambda folder: (folder / "optimizer.pt").write_bytes(b"not read"),
}
REFUSED = {
    "peft_type is 'IA3'": config(peft_type="IA3"),
    'Write "LORA"': config(peft_type="lora"),
    "has no peft_type": without("peft_type"),
    "MLX's format": rewritten(
        CONFIG, lambda _: b'{"fine_tune_type": "lora", "lora_parameters": {"rank": 4}}'
    ),
    "how MLX names its factors": renamed(r"lora_([AB])\.weight", lambda found: f"lora_{found[1].lower()}"),
    "Tinker's own format": with_tensor(
        "base_model.model.model.unembed_tokens.lora_A.weight", torch.ones(4, 72)
    ),
    "without its LM head": renamed(r"model\.layers", "layers"),
    "no module vision_tower.q_proj": with_tensor("vision_tower.q_proj.lora_A.weight", torch.ones(4, 72)),
    "replaces a whole weight": with_tensor(f"{Q}.base_layer.weight", torch.ones(72, 72)),
    "q_proj has no bias": with_tensor(f"{Q}.base_layer.bias", torch.ones(72)),
    "modules_to_save covers model.layers.0.mlp.gate_proj": config(modules_to_save=["mlp"]),
    "modules_to_save names lm_head": config(modules_to_save=["lm_head"]),
    "modules_to_save names model.norm": config(modules_to_save=["norm"]),
    "target_modules does not name it": config(target_modules=["q_proj"]),
    "k_proj, which PEFT would ignore": config(target_modules=None),
    "exclude_modules names it": config(exclude_modules=".*1.mlp.*"),
    "layers_to_transform and layers_pattern leave it out": config(
        target_modules=LINEARS, layers_to_transform=0
    ),
    "so PEFT would ignore lm_head.weight": lambda folder: [
        edit(folder)
        for edit in (
            config(target_modules=[*LINEARS, "lm_head"]),
            with_tensor("lm_head.weight", torch.ones(259, 72)),
        )
    ],
    "with different tokens": config(trainable_token_indices={"embed_tokens": [5], "model.embed_tokens": [6]}),
    "a key of more than 1,000": with_tensor(".base_layer" * 100, torch.ones(1)),
    "adds 4 tokens, but has no lm_head": tensors(
        lambda saved: (
            saved | {"lm_head.lora_A.weight": torch.ones(4, 72), "lm_head.lora_B.weight": torch.ones(263, 4)}
        )
    ),
    "lora_alpha is 0": config(lora_alpha=0),
    "alpha_pattern is 0": config(alpha_pattern={".*": 0}),
    "$.lora_alpha": config(lora_alpha=None),
    "PEFT takes for true": config(use_rslora="false"),
    "kasa_config": config(kasa_config={}),
    "use_bdlora": config(use_bdlora={"nblocks": 2}),
    "arrow_config": config(arrow_config={"top_k": 2}),
    "which this server does not know": config(init_lora_weights="next_years"),
    "more than 100,000 characters": config(target_modules="((a{1000}){1000}){1000}"),
    "ran out at": config(target_modules=r"((.|..|.?.)+)+\2\d\d"),
    "is not a safetensors file": rewritten(WEIGHTS, lambda _: b"<html>Sign in to download</html>"),
    "is too long": rewritten(WEIGHTS, lambda data: data + b"\n"),
    "do not fit its shape": rewritten(WEIGHTS, lambda data: data.replace(b"[4,72]", b"[5,72]", 1)),
    "but not its values": pickled(lambda saved: {name: own.to("meta") for name, own in saved.items()}),
    "layer_replication": config(layer_replication=[[0, 2], [1, 2]]),
    "alora_invocation_tokens": config(alora_invocation_tokens=[4, 5]),
    "use_qalora pools the inputs": lambda folder: [
        edit(folder)
        for edit in (config(use_qalora=True), with_tensor(f"{Q}.lora_A.weight", torch.ones(4, 9)))
    ],
    **{
        f"init_lora_weights is '{way}'": config(init_lora_weights=way)
        for way in ["pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "lora_ga", "loftq"]
    },
    "gives it r=8": config(r=8),
    "$.r": config(r=0),
    "no lora_magnitude_vector": config(use_dora=True),
    "no use_dora": with_tensor(f"{Q}.lora_magnitude_vector", torch.ones(72)),
    "no lora_B.bias": config(lora_bias=True),
    "trainable_tokens_delta": config(trainable_token_indices=[5]),
    "pattern that is not valid": config(rank_pattern={"(": 4}),
    "take too long": config(alpha_pattern={r"((.|..|.?.)+)+\4\d\d": 4}),
    "adapter_config.json cannot be read": rewritten(CONFIG, lambda data: data[:40]),
    "q_proj has 64 inputs, but the base model has 72": with_tensor(f"{Q}.lora_A.weight", torch.ones(4, 64)),
    "sharded run": with_tensor(f"{Q}.lora_A.weight", torch.ones(0)),
    "has only 2 layers": renamed(r"layers\.1", "layers.2"),
    "has no module transformer.layers.0.mlp.down_proj": renamed(r"model\.layers", "transformer.layers"),
    "classification head": with_tensor("base_model.model.score.weight", torch.ones(2, 72)),
    "holds no tensor": tensors(lambda saved: {}),
    "q_proj has lora_A but no lora_B": tensors(
        lambda saved: {name: tensor for name, tensor in saved.items() if name != f"{Q}.lora_B.weight"}
    ),
    "twice": with_tensor(f"{Q}.lora_B.default.weight", torch.ones(72, 4)),
    "q_proj.lora_B.weight holds NaN": with_tensor(f"{Q}.lora_B.weight", torch.full((72, 4), torch.nan)),
    "q_proj.lora_A.weight holds NaN or infinity": with_tensor(f"{Q}.lora_A.weight", -1 / torch.eye(4, 72)),
    "too large for torch.float16": with_tensor(f"{Q}.lora_A.weight", torch.full((4, 72), 1e6)),
    "is torch.int8": with_tensor(f"{Q}.lora_A.weight", torch.ones(4, 72, dtype=torch.int8)),
    "cut short": rewritten(WEIGHTS, lambda data: data[:-9]),
    "more than tensors": pickled(lambda saved: saved | {"code": shutil.which}),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_model):
    """Its values are the same in every type."""
    folder = tiny.save_adapter(tmp_path_factory.mktemp("clean"), tiny_model, rank=4)
    tensors(lambda saved: {name: tensor.bfloat16().half().float() for name, tensor in saved.items()})(folder)
    return folder


def test_harmless_differences_give_the_same_answer(tiny_model, clean, tmp_path):
    folders = [edited(clean, tmp_path / name, edit) for name, edit in HARMLESS.items()]
    with running(tiny_model, max_num_seqs=32) as engine:
        for answer in generate(engine, mixed(folders)):
            tokens = answer.request.prompt + answer.tokens
            wanted = tiny.reference_logprobs(tiny_model, clean, tokens)
            assert errors(answer, wanted).max() < 1e-3, answer.request.adapter


@pytest.mark.parametrize("reason", REFUSED)
def test_anything_else_is_refused_with_its_cause(tiny_model, clean, tmp_path, reason, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.2)
    with pytest.raises(AdapterError, match=re.escape(reason)):
        check(edited(clean, tmp_path / "bad", REFUSED[reason]), read_spec(tiny_model), torch.float16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_read_in_many_windows_and_threads_is_the_same(tiny_model, tmp_path, monkeypatch, dtype):
    folder = tiny.save_adapter(tmp_path, tiny_model, rank=16)
    tensors(lambda saved: {name: tensor.to(dtype) for name, tensor in saved.items()})(folder)
    monkeypatch.setattr(writer, "_WINDOW_BYTES", 2048)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with running(tiny_model) as engine:
        tiny.assert_matches(generate(engine, mixed([folder])), tiny_model)
