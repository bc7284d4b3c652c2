"""The Triton path with graphs on, for a model of realistic width."""

import pytest
import torch
import triton

from tests.support import tiny
from tests.support.engine import errors, generate, prompt, reported, request, running, scored

pytestmark = pytest.mark.gpu

ROOM = {"device": "cuda", "kv_cache_bytes": 1 << 30, "adapter_device_bytes": 1 << 28, "prefix_cache": False}


@pytest.fixture(scope="module")
def engine(wide_model):
    with running(wide_model, dtype="bfloat16", max_num_seqs=160, **ROOM) as engine:
        yield engine


def mixed(adapters, count, max_tokens=12):
    folders = [None, *adapters]
    lengths = [700, 33, 1, 1500, 130, 16, 77]
    return [
        scored(prompt(lengths[n % 7], n, 32000), folders[n % len(folders)], max_tokens) for n in range(count)
    ]


def test_float32_matches_peft(wide_model, wide_adapters):
    with running(wide_model, dtype="float32", max_num_batched_tokens=1024, **ROOM) as engine:
        answers = generate(engine, mixed(wide_adapters, 5))
    for answer in answers:
        assert errors(answer, tiny.reference_for(answer, wide_model)).max() < 1e-3


@pytest.mark.parametrize("count", [5, 30, 60, 120, 160])
def test_bfloat16_errs_at_most_twice_as_much_as_peft(engine, wide_model, wide_adapters, count):
    requests = mixed(wide_adapters, count, max_tokens=40)
    for answer in generate(engine, requests)[-5:]:
        exact = tiny.reference_for(answer, wide_model)
        peft = tiny.reference_for(answer, wide_model, dtype=torch.bfloat16)
        positions, tokens, _ = reported(answer)
        decoded = positions >= len(answer.request.prompt)
        allowed = 2 * (peft - exact)[positions, tokens].abs()
        assert errors(answer, exact).max() <= allowed.max()
        assert errors(answer, exact)[decoded].mean() <= allowed[decoded].mean()
        if answer.request.adapter:
            base = tiny.reference_for(answer, wide_model, with_adapter=False)
            assert errors(answer, base).max() > 3 * allowed.max()


def test_the_same_batch_gives_the_same_bits_twice(engine, wide_adapters):
    generate(engine, mixed(wide_adapters, 5, max_tokens=1))
    first, second = (generate(engine, mixed(wide_adapters, 30, max_tokens=24)) for _ in range(2))
    assert [answer.logprobs for answer in first] == [answer.logprobs for answer in second]


def test_no_kernel_compiles_once_the_engine_is_up(wide_model, wide_adapters, monkeypatch):
    compiled = []
    # No other test uses float16, so no earlier one has compiled these kernels.
    with running(wide_model, dtype="float16", max_num_seqs=160, **ROOM) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        for count in 1, 2, 9, 17, 40, 100, 160:
            for adapters in [], wide_adapters:
                generate(engine, mixed(adapters, count, max_tokens=3))
                generate(
                    engine, [request(prompt(count), next(iter(adapters), None), temperature=0.7, top_k=5)]
                )
        generate(
            engine, [request([5], temperature=1, top_p=0.5, logit_bias={7: 1.0}, repetition_penalty=1.1)]
        )
        for adapter in wide_adapters:
            generate(engine, [request(prompt(1500), adapter, max_tokens=1)])
    assert compiled == []


def test_a_batch_with_no_adapter_launches_no_lora_kernel(engine, wide_adapters):
    def kernels(adapter):
        with torch.profiler.profile() as profile:
            generate(engine, [request(prompt(300), adapter, max_tokens=4)])
        return {event.name for event in profile.events() if event.device_type.name == "CUDA"}

    assert any("lora" in name for name in kernels(wide_adapters[0]))
    base = kernels(None)
    assert "attention_decode" in base
    assert not any("lora" in name for name in base)
