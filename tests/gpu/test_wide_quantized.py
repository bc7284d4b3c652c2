"""Quantized weights on the Triton path with graphs on, for models of realistic width."""

import pytest
import torch
import triton
from safetensors.torch import load_file

from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.spec import read_spec
from lorakeet.models.weights import Checkpoint
from tests.support import tiny
from tests.support.checkpoints import FORMATS, MXFP4, ROUTERS, save_quantized
from tests.support.engine import errors, generate, mixed, reported, running
from tests.support.families import DENSE_PROJECTIONS

pytestmark = pytest.mark.gpu

ROOM = {"device": "cuda", "kv_cache_bytes": 1 << 30, "adapter_device_bytes": 1 << 28, "prefix_cache": False}
LENGTHS = (700, 33, 1, 130, 16, 77)
W8A8_ERROR, FP8_CACHE_ERROR = 0.06, 0.06
"""What each may add to the typical error of a log-probability."""

WIDTHS = {"hidden_size": 2048, "num_attention_heads": 16, "max_position_embeddings": 4096}
LLAMA = "llama", WIDTHS | {"intermediate_size": 8192, "num_key_value_heads": 4}
QWEN = WIDTHS | {"layer_types": ["linear_attention", "full_attention"]}
QWEN_DENSE = "qwen3_5_text", QWEN | {"intermediate_size": 6144}
QWEN_EXPERTS = "qwen3_5_moe_text", QWEN | {"num_experts": 16}
GPT_OSS = "gpt_oss", WIDTHS | {"hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 5}
# Each is a model, a format, the modules that stay unquantized, and the engine's settings.
CASES = {
    "fp8 by channel, fp8 cache": (
        LLAMA,
        FORMATS["compressed fp8 channel"],
        ROUTERS,
        {"kv_cache_dtype": "fp8"},
    ),
    "gptq in activation order": (LLAMA, FORMATS["gptq in activation order"], ROUTERS, {}),
    "nf4": (LLAMA, FORMATS["nf4 nested"], ROUTERS, {}),
    "qwen3.5 in awq": (QWEN_DENSE, FORMATS["awq"], ROUTERS, {}),
    "qwen3.5-moe in fp8 blocks": (QWEN_EXPERTS, FORMATS["fp8 block"], f"{ROUTERS}|in_proj_[ab]", {}),
    "gpt-oss in mxfp4": (GPT_OSS, MXFP4, ROUTERS, {}),
}


def requested_bytes():
    """Without the allocator's rounding, of up to a megabyte a tensor, which only so small a model notices."""
    return torch.cuda.memory_stats().get("requested_bytes.all.current", 0)


def assert_takes_at_most_5_percent_more_than_its_file(folder):
    """The file holds in float32 what it does not quantize, so those tensors count as bfloat16."""
    spec, before = read_spec(folder), requested_bytes()
    model = load_decoder(Layout(spec), Checkpoint(folder, spec), 16, torch.bfloat16, torch.device("cuda"))
    held = requested_bytes() - before
    file = sum(
        tensor.nbytes // (2 if tensor.dtype == torch.float32 and name.endswith("weight") else 1)
        for name, tensor in load_file(folder / "model.safetensors").items()
    )
    print(f"{len(model.linears)} matrices take {held / file:.3f} of their file")
    assert held <= 1.05 * file


@pytest.mark.parametrize("name", CASES)
def test_bfloat16_stays_near_peft_and_compiles_nothing_once_it_is_up(tmp_path, name, monkeypatch):
    (kind, config), form, skip, settings = CASES[name]
    model = tiny.save_model(tmp_path / "original", kind, **config)
    quantized, dequantized = save_quantized(tmp_path, model, form, skip)
    adapters = [
        tiny.save_adapter(
            tmp_path / str(rank), dequantized, rank, seed=rank, target_modules=DENSE_PROJECTIONS
        )
        for rank in (16, 3, 76)
    ]
    assert_takes_at_most_5_percent_more_than_its_file(quantized)
    folders, answers, compiled = [None, *adapters], [], []
    with running(quantized, dtype="bfloat16", max_num_seqs=160, **ROOM, **settings) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        answers += generate(engine, mixed(adapters[:1], (20,), max_tokens=24))
        for count in 1, 5, 30, 60, 160:
            answers += generate(engine, mixed((folders * 40)[:count], LENGTHS, max_tokens=24))[-2:]
    rounding = W8A8_ERROR * ("fp8" in name) + FP8_CACHE_ERROR * ("kv_cache_dtype" in settings)
    # Rounding can send a token to another expert, which would decide the mean.
    typical = torch.median if read_spec(quantized).experts else torch.mean
    for answer in answers:
        exact = tiny.reference_for(answer, dequantized)
        peft = tiny.reference_for(answer, dequantized, dtype=torch.bfloat16)
        positions, tokens, _ = reported(answer)
        error, peft_error = typical(errors(answer, exact)), typical((peft - exact)[positions, tokens].abs())
        print(f"Error {error:.4f}, and PEFT's in bfloat16 {peft_error:.4f}")
        assert error <= 2 * peft_error + rounding
    assert compiled == []
