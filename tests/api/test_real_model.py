"""SmolLM2 from the hub, with an adapter, through the `openai` client."""

import pydantic
import pytest
import torch
from huggingface_hub.constants import HF_HOME
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.script import REAL_MODEL as MODEL
from tests.api.script import user
from tests.support import tiny
from tests.support.server import Server


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return tiny.save_adapter(tmp_path_factory.mktemp("tuned"), MODEL, rank=4, target_modules=["v_proj"])


@pytest.fixture(scope="module")
def client(tmp_path_factory, adapter):
    flags = ["--max-model-len=512", "--kv-cache-memory-bytes=64Mi", "--lora-modules", f"tuned={adapter}"]
    # With no cache folder of its own, it shares the hub's usual one.
    folder = tmp_path_factory.mktemp("smol")
    env = {"LORAKEET_CACHE_DIR": "", "XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME}
    with Server(MODEL, *flags, folder=folder, env=env) as server:
        yield server.openai


def test_chats_say_what_transformers_and_peft_say(client, adapter):
    tokenizer, messages = AutoTokenizer.from_pretrained(MODEL), user("What is the capital of France?")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    said = []
    for name in ("base", "tuned"):
        model = PeftModel.from_pretrained(model, adapter) if name == "tuned" else model
        tokens = model.generate(**prompt, do_sample=False, max_new_tokens=10)[
            0, prompt["input_ids"].shape[1] :
        ]
        answer = client.chat.completions.create(model=name, messages=messages, temperature=0, max_tokens=10)
        said.append(answer.choices[0].message.content)
        assert said[-1] == tokenizer.decode(tokens, skip_special_tokens=True)
    assert "Paris" in said[0] != said[1]


def test_any_script_survives_a_stream(client):
    text = "नमस्ते 🦜 مرحبا"
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": text}}}
    stream = client.chat.completions.create(
        model="tuned", messages=user("Hi"), response_format=format, stream=True
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == f'"{text}"'


def test_the_clients_own_parsing_gets_its_type(client):
    class Answer(pydantic.BaseModel):
        is_capital: bool

    messages = user("Is Paris the capital of France?")
    answer = client.chat.completions.parse(model="base", messages=messages, response_format=Answer)
    assert isinstance(answer.choices[0].message.parsed, Answer)
