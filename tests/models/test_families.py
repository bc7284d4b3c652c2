"""Each family against transformers, with adapters against PEFT."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import TRITON, cache_tensors, errors, generate, mixed, prompt, request, running
from tests.support.families import FAMILIES

DENSE = [
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "qkv_proj",
    "dense",
    "fc1",
    "fc2",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
    "in_proj_qkv",
    "in_proj_a",
    "out_proj",
    "per_layer_model_projection",
]
FORMS = [
    {"rank": 11},
    {"rank": 4, "use_dora": True, "target_modules": DENSE, "modules_to_save": ["norm"]},
    {"rank": 8, "lora_bias": True, "target_modules": DENSE},
]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    kind, config = FAMILIES[request.param]
    model = tiny.save_model(tmp_path_factory.mktemp(request.param), kind, **config)
    return model, [
        tiny.save_adapter(model / str(seed), model, seed=seed, **form) for seed, form in enumerate(FORMS)
    ]


def test_a_family_gives_the_answers_of_transformers_and_peft(family):
    model, adapters = family
    with running(model, max_num_batched_tokens=48) as engine:
        tiny.assert_matches(generate(engine, mixed([None, *adapters, adapters[0]])), model)


@pytest.mark.gpu
def test_a_family_matches_peft_on_the_triton_backend(family):
    model, adapters = family
    with running(model, max_num_batched_tokens=48, **TRITON) as engine:
        tiny.assert_matches(generate(engine, mixed([None, *adapters, adapters[0]])), model)


@pytest.mark.parametrize("name", ["phi-2", "gemma-3", "deepseek"])
def test_the_most_unusual_families_match_peft_in_one_layer_of_triton_kernels(tmp_path, name):
    """Few enough tokens for the interpreter."""
    kind, config = FAMILIES[name]
    small = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "sliding_window": 2, "n_routed_experts": 4}
    model = tiny.save_model(
        tmp_path, kind, **config | small | {"num_attention_heads": 2, "num_key_value_heads": 2}
    )
    adapters = [
        tiny.save_adapter(model / str(seed), model, seed=seed, **form) for seed, form in enumerate(FORMS[:2])
    ]
    with running(model, **TRITON) as engine:
        tiny.assert_matches(generate(engine, mixed(adapters, (3, 2), max_tokens=2)), model)


@pytest.mark.parametrize(
    ("name", "fewer"),
    [
        ("qwen3.5-moe", {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 2}),
        ("gemma-4-e2b", {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}),
        ("gpt-oss", {"layer_types": ["sliding_attention"], "sliding_window": 2}),
    ],
)
def test_the_layers_that_llama_lacks_match_peft_in_triton_kernels(tmp_path, name, fewer):
    kind, config = FAMILIES[name]
    model = tiny.save_model(
        tmp_path, kind, **config | fewer | {"num_hidden_layers": len(fewer["layer_types"])}
    )
    with running(model, **TRITON) as engine:
        for tensor in cache_tensors(engine):
            tensor.fill_(torch.nan)
        requests = mixed([tiny.save_adapter(model / "adapter", model, rank=3)], (2,), max_tokens=2)
        tiny.assert_matches(generate(engine, requests), model)


def test_a_family_gives_them_when_the_last_layer_skips_the_prompts_other_rows(family):
    model, adapters = family
    requests = [
        request(prompt(40 + n, n), folder, max_tokens=2, logprobs=5)
        for n, folder in enumerate([None, *adapters])
    ]
    with running(model) as engine:
        for answer in generate(engine, requests):
            assert errors(answer, tiny.reference_for(answer, model)).max() < 1e-3
