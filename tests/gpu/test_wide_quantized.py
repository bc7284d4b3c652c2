"""Quantized weights on the Triton path with graphs on, for a model of realistic width."""

import pytest
import torch
import triton

from tests.support import tiny
from tests.support.checkpoints import FORMATS, save_quantized
from tests.support.engine import errors, generate, mixed, reported, running

pytestmark = pytest.mark.gpu

ROOM = {"device": "cuda", "kv_cache_bytes": 1 << 30, "adapter_device_bytes": 1 << 28, "prefix_cache": False}
LENGTHS = (700, 33, 1, 130, 16, 77)
W8A8_MEAN_ERROR = 0.15


@pytest.mark.parametrize(
    "name", ["compressed fp8 channel", "fp8 block", "awq", "gptq in activation order", "nf4 nested"]
)
def test_bfloat16_stays_near_peft_and_compiles_nothing_once_it_is_up(
    tmp_path, wide_model, wide_adapters, name, monkeypatch
):
    quantized, dequantized = save_quantized(tmp_path, wide_model, FORMATS[name])
    folders, answers, compiled = [None, *wide_adapters], [], []
    with running(quantized, dtype="bfloat16", max_num_seqs=160, **ROOM) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        for count in 1, 5, 30, 60, 160:
            answers += generate(engine, mixed((folders * 32)[:count], LENGTHS, max_tokens=24))[-2:]
    assert compiled == []
    for answer in answers:
        exact = tiny.reference_for(answer, dequantized)
        peft = tiny.reference_for(answer, dequantized, dtype=torch.bfloat16)
        positions, tokens, _ = reported(answer)
        allowed = 2 * (peft - exact)[positions, tokens].abs().mean() + W8A8_MEAN_ERROR * ("fp8" in name)
        assert errors(answer, exact).mean() <= allowed
