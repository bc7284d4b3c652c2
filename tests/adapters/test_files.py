"""Files that differ harmlessly give one answer. Any other difference is refused by name."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.adapters import writer
from lorakeet.adapters.summary import check
from lorakeet.common.errors import AdapterError
from lorakeet.models.spec import read_spec
from tests.support import tiny
from tests.support.engine import errors, generate, mixed, running

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"


def tensors(change):
    def edit(folder):
        changed = change(load_file(folder / WEIGHTS))
        save_file({name: tensor.contiguous().clone() for name, tensor in changed.items()}, folder / WEIGHTS)

    return edit


def renamed(pattern, replacement):
    return tensors(
        lambda saved: {re.sub(pattern, replacement, name): tensor for name, tensor in saved.items()}
    )


def with_tensor(name, value):
    return tensors(lambda saved: saved | {name: value})


def config(**fields):
    return lambda folder: (folder / CONFIG).write_text(
        json.dumps(json.loads((folder / CONFIG).read_text()) | fields)
    )


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def pickled(change=dict, **options):
    def edit(folder):
        torch.save(change(load_file(folder / WEIGHTS)), folder / "adapter_model.bin", **options)
        (folder / WEIGHTS).unlink()

    return edit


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
    "null patterns": config(rank_pattern=None, alpha_pattern=None),
    "a quantized base": config(base_model_name_or_path="someone/model-bnb-4bit"),
    "a byte order mark": rewritten(CONFIG, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")),
    "optimizer state": lambda folder: (folder / "optimizer.pt").write_bytes(b"not read"),
}
REFUSED = {
    "peft_type is 'IA3'": config(peft_type="IA3"),
    "bias is 'all'": config(bias="all"),
    "layer_replication": config(layer_replication=[[0, 2], [1, 2]]),
    "alora_invocation_tokens": config(alora_invocation_tokens=[4, 5]),
    "use_qalora": config(use_qalora=True),
    "use_next_years_variant": config(use_next_years_variant=True),
    **{f"init_lora_weights is '{way}'": config(init_lora_weights=way) for way in ["pissa", "olora", "loftq"]},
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
    "layers.2.mlp.down_proj.lora_A.weight matches nothing": renamed(r"layers\.1", "layers.2"),
    "transformer.layers.0.mlp.down_proj.lora_A": renamed(r"model\.layers", "transformer.layers"),
    "score.weight matches nothing": with_tensor("base_model.model.score.weight", torch.ones(2, 72)),
    "holds no tensor": tensors(lambda saved: {}),
    "q_proj has lora_A but no lora_B": tensors(
        lambda saved: {name: tensor for name, tensor in saved.items() if name != f"{Q}.lora_B.weight"}
    ),
    "twice": with_tensor(f"{Q}.lora_B.default.weight", torch.ones(72, 4)),
    "q_proj.lora_B.weight holds NaN": with_tensor(f"{Q}.lora_B.weight", torch.full((72, 4), torch.nan)),
    "q_proj.lora_A.weight holds NaN or infinity": with_tensor(f"{Q}.lora_A.weight", -1 / torch.eye(4, 72)),
    "too large for torch.float16": with_tensor(f"{Q}.lora_A.weight", torch.full((4, 72), 1e6)),
    "is I8": with_tensor(f"{Q}.lora_A.weight", torch.ones(4, 72, dtype=torch.int8)),
    "cut short": rewritten(WEIGHTS, lambda data: data[:-9]),
    "more than tensors": pickled(lambda saved: saved | {"code": shutil.which}),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_model):
    """Its values are the same in every type."""
    folder = tiny.save_adapter(tmp_path_factory.mktemp("clean"), tiny_model, rank=4)
    tensors(lambda saved: {name: tensor.bfloat16().half().float() for name, tensor in saved.items()})(folder)
    return folder


def edited(clean, folder, edit):
    edit(shutil.copytree(clean, folder))
    return folder


def test_harmless_differences_give_the_same_answer(tiny_model, clean, tmp_path):
    folders = [edited(clean, tmp_path / name, edit) for name, edit in HARMLESS.items()]
    with running(tiny_model) as engine:
        for answer in generate(engine, mixed(folders)):
            tokens = answer.request.prompt + answer.tokens
            wanted = tiny.reference_logprobs(tiny_model, clean, tokens)
            assert errors(answer, wanted).max() < 1e-3, answer.request.adapter


@pytest.mark.parametrize("reason", REFUSED)
def test_anything_else_is_refused_with_its_cause(tiny_model, clean, tmp_path, reason):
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
