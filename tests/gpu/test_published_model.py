"""The README's example on a GPU: SmolLM2's published weights with the two example adapters, over HTTP."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from examples.train_adapters import MODEL
from tests.support import tiny
from tests.support.server import Server

pytestmark = pytest.mark.gpu

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def test_the_example_adapters_answer_in_their_styles_within_the_bfloat16_bound_of_peft(tmp_path):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    subprocess.run([sys.executable, "-m", "examples.train_adapters", tmp_path], check=True)
    flags = ["--device=cuda", "--threads=4", "--kv-cache-memory-bytes=1Gi", "--adapter-device-memory=256Mi"]
    flags += ["--lora-modules", *(f"{name}={tmp_path / name}" for name in ("pirate", "json"))]
    asked = {"messages": MESSAGES, "temperature": 0, "max_tokens": 40, "logprobs": True, "top_logprobs": 5}
    with Server(model, *flags, folder=tmp_path) as server:
        choices = {
            name: server.openai.chat.completions.create(
                model=name, extra_body={"return_tokens_as_token_ids": True}, **asked
            ).choices[0]
            for name in ("base", "pirate", "json")
        }
    assert all(word in server.log for word in ("triton", "bfloat16", "Capturing graphs"))
    assert choices["pirate"].message.content.startswith("Arr, matey!")
    assert "Paris" in json.loads(choices["json"].message.content)["answer"]

    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(MESSAGES, add_generation_prompt=True)[
        "input_ids"
    ]
    for name, choice in choices.items():
        assert "Paris" in choice.message.content
        tokens = prompt + [token_id(score) for score in choice.logprobs.content]
        scores = [
            (position, token_id(top), top.logprob)
            for position, score in enumerate(choice.logprobs.content, len(prompt) - 1)
            for top in score.top_logprobs
        ]
        positions, token_ids, ours = map(torch.tensor, zip(*scores, strict=True))
        adapter = None if name == "base" else Path(tmp_path, name)
        exact, peft = (
            tiny.reference_logprobs(model, adapter, tokens, dtype)[positions, token_ids]
            for dtype in (torch.float32, torch.bfloat16)
        )
        error, peft_error = (ours - exact).abs().max(), (peft - exact).abs().max()
        print(
            f"{name}: {choice.message.content!r}. Error {error:.3f}, and PEFT's in bfloat16 {peft_error:.3f}"
        )
        assert error <= 2 * peft_error


def token_id(score):
    return int(score.token.removeprefix("token_id:"))
