import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.script import PARROT_TEMPLATE, SCRIPT, TOOLS
from tests.support import tiny
from tests.support.server import Server


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its context is long enough for a request to outlast any test."""
    return tiny.save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)


@pytest.fixture(scope="session")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, model):
    return {
        name: tiny.save_adapter(tmp_path_factory.mktemp(name), model, rank=rank, seed=rank)
        for name, rank in {"small": 4, "large": 24}.items()
    }


@pytest.fixture(scope="session")
def parrot(tmp_path_factory, model):
    """An adapter with a chat template of its own, trained until it says what SCRIPT says."""
    folder = tmp_path_factory.mktemp("parrot")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = PARROT_TEMPLATE
    tokenizer.save_pretrained(folder)
    rows = []
    for question, answer in SCRIPT.items():
        messages, tools = [{"role": "user", "content": question}], TOOLS if "<tool_call>" in answer else None
        prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
        start, ids = len(tokenizer.encode(prompt)), tokenizer.encode(prompt + answer + tokenizer.eos_token)
        rows.append((torch.tensor([ids]), start))
    torch.manual_seed(0)
    config = LoraConfig(r=32, lora_alpha=64, target_modules="all-linear")
    trained = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    optimizer = torch.optim.Adam(trained.parameters(), lr=3e-3)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for _ in range(2000):
        logprobs = torch.cat(
            [
                trained(ids).logits[0, at - 1 : -1].log_softmax(-1).gather(1, ids[0, at:, None])
                for ids, at in rows
            ]
        )
        if logprobs.min().exp() > 0.6:
            break
        optimizer.zero_grad()
        (-logprobs.mean()).backward()
        optimizer.step()
    torch.set_num_threads(threads)
    assert logprobs.min().exp() > 0.6
    trained.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0}))
    return folder


@pytest.fixture(scope="package")
def server(tmp_path_factory, model, adapters, parrot):
    """Started with a command line written for vLLM."""
    folder = tmp_path_factory.mktemp("server")
    (folder / "token").write_text("admin-secret\n")
    flags = [
        *("--served-model-name", "base", "alias", "--enable-lora", "--max-loras", 4, "--max_lora_rank", 8),
        *("--max-cpu-loras=8", "--disable-log-requests", "-tp", 1, "--gpu-memory-utilization", 0.8),
        *(
            "--lora-modules",
            f"small={adapters['small']}",
            f"missing={folder / 'nowhere'}",
            f"parrot={parrot}",
        ),
        *("--lora-modules", json.dumps({"name": "large", "path": str(adapters["large"])})),
        *(
            "--enforce-eager",
            "--max-num-seqs",
            32,
            "--max-model-len",
            "32K",
            "--kv-cache-memory-bytes",
            "64Mi",
        ),
        *("--max-logprobs", 24, "--allow-runtime-adapters", "--admin-token-file", folder / "token"),
    ]
    with Server(f"--model={model}", *flags, folder=folder) as server:
        server.token_file = folder / "token"
        yield server
        assert "Traceback" not in server.log
