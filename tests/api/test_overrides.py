"""The flags that change the model's own files, and CORS, on one real server."""

import json
import shutil

import pytest
import torch

from lorakeet.commands.model_overlay import Overrides
from lorakeet.common.errors import LorakeetError
from tests.support import tiny
from tests.support.server import Server

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
ORIGIN = "https://app.example.com"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save_model(
        tmp_path_factory.mktemp("own"), rope_parameters={"rope_type": "default", "rope_theta": 50.0}
    )
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "temperature": 9.0}')
    return folder


@pytest.fixture(scope="module")
def overridden(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overridden")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "other:{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder / "tokenizer")
    flags = {
        "hf-overrides": {"rope_scaling": YARN, "max_position_embeddings": 2048},
        "override-generation-config": {"temperature": 0},
        "tokenizer": str(folder / "tokenizer"),
        "allowed-origins": [ORIGIN],
        "max-model-len": "auto",
        "api-key": "none",
    }
    (folder / "flags.yaml").write_text(json.dumps(flags))
    with Server(model, "--config", folder / "flags.yaml", folder=folder) as server:
        yield server


def test_hf_overrides_give_what_transformers_gives_for_the_changed_config(overridden, model, tmp_path):
    changed = shutil.copytree(model, tmp_path / "changed")
    config = json.loads((changed / "config.json").read_text())
    config |= {"rope_parameters": YARN | {"rope_theta": 50.0}, "max_position_embeddings": 2048}
    (changed / "config.json").write_text(json.dumps(config))
    tokens = list(range(5, 65))
    answer = overridden.openai.completions.create(
        model="base", prompt=tokens, max_tokens=0, echo=True, logprobs=0
    )
    found = torch.tensor(answer.choices[0].logprobs.token_logprobs[1:])
    wanted, unchanged = (
        tiny.reference_logprobs(one, None, tokens)[range(59), tokens[1:]] for one in (changed, model)
    )
    assert (found - wanted).abs().max() < 1e-3 < 0.05 < (found - unchanged).abs().max()
    assert overridden.http.get("/v1/models").json()["data"][0]["max_model_len"] == 2048


def test_overridden_sampling_defaults_stand_beside_the_models_own(overridden):
    chat = {"model": "base", "messages": [{"role": "user", "content": "Hi"}], "n": 4}
    answer = overridden.openai.chat.completions.create(**chat)
    assert len({choice.message.content for choice in answer.choices}) == 1
    assert answer.usage.completion_tokens == 4 * 3


def test_another_tokenizer_brings_its_template(overridden):
    tokens = overridden.http.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()
    assert tiny.byte_tokenizer().decode(tokens["tokens"]) == "other:Hi"


@pytest.mark.parametrize(("origin", "allowed"), [(ORIGIN, ORIGIN), ("https://other.example.com", None)])
def test_only_allowed_origins_pass_a_browsers_preflight(overridden, origin, allowed):
    headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
    answer = overridden.http.options("/v1/completions", headers=headers)
    assert answer.headers.get("access-control-allow-origin") == allowed


def test_an_override_that_would_miss_the_text_config_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"a": 1, "b": 2}}')

    def applied(config):
        overrides = Overrides(
            config=config, generation_config={}, keeps_sampling_defaults=True, tokenizer=None
        )
        return json.loads((overrides.apply(tmp_path) / "config.json").read_text())

    assert applied({"text_config": {"a": 3}}) == {"text_config": {"a": 3, "b": 2}}
    with pytest.raises(LorakeetError, match="has a in text_config"):
        applied({"a": 3})
