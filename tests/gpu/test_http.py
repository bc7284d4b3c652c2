"""Requests through the HTTP server, on the GPU."""

import pytest

from tests.support import tiny
from tests.support.engine import prompt
from tests.support.server import Server

pytestmark = pytest.mark.gpu


def test_the_server_gives_pefts_answer_and_follows_a_schema(wide_model, wide_adapters, tmp_path):
    flags = [
        "--device=cuda",
        "--dtype=bfloat16",
        "--kv-cache-memory-bytes=1Gi",
        "--max-num-seqs=8",
        "--threads=4",
    ]
    flags += ["--adapter-device-memory=256Mi", "--lora-modules", f"own={wide_adapters[0]}"]
    tokens = prompt(40, vocab=32000)
    with Server(wide_model, *flags, folder=tmp_path) as server:
        asked = {"model": "own", "prompt": tokens, "max_tokens": 4, "temperature": 0}
        scores = server.openai.completions.create(echo=True, logprobs=0, **asked).choices[0].logprobs
        schema = {"type": "json_schema", "json_schema": {"name": "it", "schema": {"enum": ["yes", "no"]}}}
        stream = server.openai.chat.completions.create(
            model="own", messages=[{"role": "user", "content": "Hi"}], response_format=schema, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) in ('"yes"', '"no"')
        assert "triton" in server.log
    own, base = (
        tiny.reference_logprobs(wide_model, folder, tokens)[range(39), tokens[1:]].tolist()
        for folder in (wide_adapters[0], None)
    )
    assert scores.token_logprobs[1:40] == pytest.approx(own, abs=0.15)
    assert scores.token_logprobs[1:40] != pytest.approx(base, abs=0.5)
