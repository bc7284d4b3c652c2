"""Adapters on quantized bases, against PEFT on the dequantized weights; and the FP8 KV cache."""

import pytest
import torch
from transformers import DynamicCache

from lorakeet.engine.budget import plan
from lorakeet.engine.config import EngineConfig
from lorakeet.kernels.quantized import FP8, from_fp8, to_fp8
from tests.support import checkpoints, tiny
from tests.support.checkpoints import FORMATS, MXFP4, save_quantized
from tests.support.engine import TRITON, cache_tensors, errors, generate, mixed, running
from tests.support.families import FAMILIES
from tests.support.forms import FORMS
from tests.support.server import Server

DORA = {"rank": 3, "use_dora": True}
EXPERTS = {"rank": 3, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def assert_serves(quantized, dequantized, adapters, **settings):
    with running(quantized, max_num_batched_tokens=48, **settings) as engine:
        tiny.assert_matches(generate(engine, mixed([None, *adapters], (37, 18))), dequantized)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With adapters that were trained on the original, as most are."""
    model = tiny.save_model(tmp_path_factory.mktemp("llama"), attention_bias=True)
    forms = ["patterns", "dora", "dora and its biases", "dora on embedding and head", "added and saved"]
    return model, [tiny.save_adapter(model / name, model, **FORMS[name]) for name in forms]


@pytest.mark.parametrize("name", ["fp8 block", "awq", "gptq in activation order", "nf4 nested"])
def test_adapters_give_pefts_answers_in_each_layout(tmp_path, llama, name, monkeypatch):
    monkeypatch.setattr("lorakeet.adapters.base._CHUNK_SIZE", 2000)
    monkeypatch.setattr("lorakeet.kernels.pytorch.matmul._DEQUANTIZED_SIZE", 5000)
    assert_serves(*save_quantized(tmp_path, llama[0], FORMATS[name]), llama[1])


def test_fp8_at_load_gives_the_answers_of_a_checkpoint_that_compressed_tensors_quantized(tmp_path, llama):
    _, dequantized = save_quantized(tmp_path, llama[0], FORMATS["compressed fp8 channel"])
    assert_serves(llama[0], dequantized, llama[1][:2], quantization="fp8")


@pytest.mark.parametrize(
    ("family", "changes", "form", "adapters"),
    [
        ("gpt-oss", {"hidden_size": 64, "intermediate_size": 96}, MXFP4, [EXPERTS]),
        ("qwen3.5-moe", {}, FORMATS["fp8 block"], [EXPERTS, DORA | {"target_modules": r".*_attn\..*proj.*"}]),
        (
            "deepseek",
            {},
            FORMATS["gptq in activation order"],
            [DORA | {"target_modules": r".*_attn\..*proj.*"}],
        ),
    ],
    ids=["mxfp4 experts", "mixed projections", "latent attention"],
)
def test_adapters_give_pefts_answers_on_other_families(tmp_path, family, changes, form, adapters):
    model = tiny.save_model(tmp_path / "original", FAMILIES[family][0], **FAMILIES[family][1] | changes)
    quantized, dequantized = save_quantized(tmp_path, model, form, skip="in_proj_[ab]|gate$")
    saved = [
        tiny.save_adapter(tmp_path / str(index), dequantized, **one) for index, one in enumerate(adapters)
    ]
    assert_serves(quantized, dequantized, saved)


def test_activation_order_and_dora_give_pefts_answers_on_two_ranks(tmp_path, llama):
    saved = save_quantized(tmp_path, llama[0], checkpoints.gptq(16, sym=False, desc_act=True))
    assert_serves(*saved, llama[1][:3], tensor_parallel_size=2, threads=1)


@pytest.mark.parametrize("name", ["fp8 block", "gptq in activation order"])
def test_triton_kernels_give_pefts_answers_on_a_checkpoint(tmp_path, name):
    """Few enough tokens for the interpreter."""
    model = tiny.save_model(tmp_path / "original", num_hidden_layers=1)
    quantized, dequantized = save_quantized(tmp_path, model, FORMATS[name])
    adapter = tiny.save_adapter(tmp_path / "adapter", model, **DORA)
    with running(quantized, **TRITON) as engine:
        tiny.assert_matches(generate(engine, mixed([adapter], (2,), max_tokens=2)), dequantized)


@pytest.mark.parametrize("family", ["llama-3", "deepseek"])
def test_both_back_ends_store_the_same_fp8_cache(tmp_path, family):
    model = tiny.save_model(tmp_path, FAMILIES[family][0], **FAMILIES[family][1] | {"num_hidden_layers": 1})
    caches = []
    for settings in {}, TRITON:
        with running(model, kv_cache_dtype="fp8", **settings) as engine:
            (cache,) = (tensor.view(torch.uint8).zero_() for tensor in cache_tensors(engine))
            generate(engine, mixed([None], (5,), max_tokens=1))
            caches.append(cache[cache != 0].cpu().sort().values)
    assert len(caches[0]) > 100
    assert torch.equal(*caches)


def test_fp8_conversions_are_exact_and_saturate():
    every = torch.arange(256, dtype=torch.uint8).view(FP8)
    finite = every.float().isfinite()
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        assert torch.equal(from_fp8(every, dtype)[finite], every.to(dtype)[finite])
    assert to_fp8(torch.tensor([1e4, -torch.inf, 1.06])).tolist() == [448, -448, 1]


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *others, **options):
        return super().update(keys.to(FP8).float(), values.to(FP8).float(), *others, **options)


@pytest.mark.parametrize("family", ["llama-3", "gpt-oss", "deepseek"])
def test_an_fp8_cache_gives_the_answers_of_transformers_with_rounded_keys_and_values(tmp_path, family):
    """A value that lies between two of FP8's may round either way, so this bounds the median."""
    model = tiny.save_model(tmp_path, FAMILIES[family][0], **FAMILIES[family][1])
    with running(model, kv_cache_dtype="fp8", max_num_batched_tokens=16) as engine:
        (answer,) = generate(engine, mixed([None]))
        assert {tensor.dtype for tensor in cache_tensors(engine)} == {FP8}
    tokens = torch.tensor([answer.request.prompt + answer.tokens], device=tiny.DEVICE)
    with torch.no_grad():
        rounded = tiny.load_base(model)(tokens, cache=Fp8Cache()).logits[0].log_softmax(-1).cpu()
    assert errors(answer, rounded).median() < 1e-3
    assert 0.003 < errors(answer, tiny.reference_for(answer, model)).mean() < 0.1


def test_an_fp8_cache_holds_twice_the_tokens(tiny_model):
    settings = {"model": str(tiny_model), "device": "cpu", "dtype": "bfloat16", "kv_cache_bytes": 3 << 20}
    plain, fp8 = (plan(EngineConfig(**settings, kv_cache_dtype=one))[1] for one in ("auto", "fp8"))
    assert [2 * count for count in plain.num_blocks.values()] == list(fp8.num_blocks.values())


def test_the_server_gives_its_engine_both_flags(tiny_model, tmp_path):
    with running(tiny_model, quantization="fp8", kv_cache_dtype="fp8") as engine:
        (answer,) = generate(engine, mixed([None], max_tokens=1))
    with Server(tiny_model, "--quantization=fp8", "--kv-cache-dtype=fp8", folder=tmp_path) as server:
        asked = {"model": "base", "prompt": answer.request.prompt, "max_tokens": 1}
        (choice,) = server.openai.completions.create(**asked, echo=True, logprobs=0).choices
    served = torch.tensor(choice.logprobs.token_logprobs[1:-1])
    assert (
        served - torch.tensor([one.chosen for one in answer.started.prompt_logprobs])
    ).abs().median() < 1e-4
    assert "The weights are FP8 by channel" in server.log
