"""Qwen3.5, Gemma 4 and gpt-oss at their real widths but for smaller experts, with graphs on."""

import pytest
import torch
import triton

from tests.support import tiny
from tests.support.engine import errors, generate, prompt, reported, running, scored
from tests.support.families import DENSE_PROJECTIONS

pytestmark = pytest.mark.gpu

ROOM = {"device": "cuda", "kv_cache_bytes": 4 << 30, "adapter_device_bytes": 1 << 30, "prefix_cache": False}
SMALL = {"vocab_size": 32000, "max_position_embeddings": 4096}
QWEN = {"num_attention_heads": 16, "layer_types": ["linear_attention", "full_attention"]}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
# A field that is left out has transformers' default, which is that model's.
MODELS = {
    "qwen3.5-9b": (
        "qwen3_5_text",
        QWEN | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4},
    ),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", QWEN | {"hidden_size": 2048, "moe_intermediate_size": 128}),
    "gemma-4-31b": (
        "gemma4_text",
        GEMMA
        | {"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "sliding_window": 1024}
        | {"num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": True},
    ),
    "gemma-4-e4b": (
        "gemma4_text",
        {"hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 8, "num_hidden_layers": 4}
        | {
            "layer_types": GEMMA["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": 32000,
        },
    ),
    "gpt-oss-20b": (
        "gpt_oss",
        {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 8}
        | {"num_attention_heads": 64, "num_key_value_heads": 8},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def family(request, tmp_path_factory):
    kind, config = MODELS[request.param]
    model = tiny.save_model(tmp_path_factory.mktemp(request.param), kind, **SMALL | config)
    return model, [
        tiny.save_adapter(model / str(rank), model, rank, seed=rank, target_modules=DENSE_PROJECTIONS)
        for rank in (16, 3, 76)
    ]


def mixed(adapters, count, max_tokens):
    folders, lengths = [None, *adapters], [700, 33, 1, 1500, 130, 16, 77]
    return [
        scored(prompt(lengths[n % 7], n, 32000), folders[n % len(folders)], max_tokens) for n in range(count)
    ]


def test_float32_matches_peft(family):
    """Of so many experts, rounding now and then picks another for a token, so a few tokens may differ."""
    model, adapters = family
    with running(model, dtype="float32", max_num_seqs=8, max_num_batched_tokens=1024, **ROOM) as engine:
        answers = generate(engine, mixed(adapters, 5, 12))
    for answer in answers:
        assert errors(answer, tiny.reference_for(answer, model)).quantile(0.95) < 2e-3


def test_bfloat16_errs_at_most_twice_as_much_as_peft_and_compiles_nothing_late(family, monkeypatch):
    (model, adapters), compiled, answers = family, [], []
    with running(model, dtype="bfloat16", max_num_seqs=80, **ROOM) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        for count, used in (1, []), (2, adapters[:1]), (30, []), (30, adapters), (80, adapters):
            answers += generate(engine, mixed(used, count, 40))[-3:]
    assert compiled == []
    for answer in answers:
        exact = tiny.reference_for(answer, model)
        peft = tiny.reference_for(answer, model, dtype=torch.bfloat16)
        positions, tokens, _ = reported(answer)
        allowed, decoded = (
            2 * (peft - exact)[positions, tokens].abs(),
            positions >= len(answer.request.prompt),
        )
        assert errors(answer, exact).median() <= allowed.median()
        assert errors(answer, exact)[decoded].median() <= allowed[decoded].median()
