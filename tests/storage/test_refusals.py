"""What `lorakeet serve` says of a model on the hub before it downloads the weights."""

import json

import pytest

from tests.storage.hub import SOURCE
from tests.support.eventually import eventually
from tests.support.server import Server

pytestmark = pytest.mark.anyio

SMALL = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("config", "gated", "words"),
    [
        ({"model_type": "mamba"}, False, "'mamba' is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, False, "quantized"),
        ({"intermediate_size": 1 << 36}, False, "does not fit"),
        ({}, True, "is gated"),
    ],
    ids=["architecture", "quantized", "memory", "gated"],
)
async def test_a_model_that_cannot_be_served_is_not_downloaded(hub, tmp_path, config, gated, words):
    hub.push({"config.json": json.dumps(SMALL | config).encode(), "model.safetensors": bytes(2000)})
    hub.token, hub.gated = gated and "hf_right", gated
    server = Server(SOURCE, folder=tmp_path, env=hub.credentials)
    try:
        await eventually(lambda: server.process.poll() is not None, seconds=300)
    finally:
        server.stop()
    assert (server.process.returncode, "model.safetensors" in hub.downloads) == (1, False)
    assert words in server.log.splitlines()[-1]
    assert "Traceback" not in server.log
