"""/classify, and the calls that TRL's asynchronous GRPO trainer makes around each step."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import tiny
from tests.support.classifiers import reference_scores, save_classifier
from tests.support.server import wait_until


def load(server, name, folder):
    body = {"lora_name": name, "lora_path": str(folder), "load_inplace": False}
    server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()


@pytest.fixture(scope="module")
def heads(server, model, tmp_path_factory):
    folders = {
        name: save_classifier(tmp_path_factory.mktemp(name), model, n)
        for name, n in [("topic", 3), ("reward", 1)]
    }
    for name, folder in folders.items():
        load(server, name, folder)
    yield folders
    for name in folders:
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def probs(server, model, **body):
    answer = server.http.post("/classify", json={"model": model, **body})
    assert answer.status_code == 200, answer.text
    return torch.tensor([each["probs"] for each in answer.json()["data"]])


def test_a_classifier_gives_pefts_probabilities_in_the_order_of_its_inputs(server, model, tokenizer, heads):
    texts = ["A long one. " * 60, "short", "padded<|endoftext|><|endoftext|>"]
    wanted = torch.stack([reference_scores(model, heads["topic"], tokenizer.encode(text)) for text in texts])
    answer = server.http.post("/classify", json={"model": "topic", "input": texts}).json()
    assert [each["label"] for each in answer["data"]] == [f"LABEL_{index}" for index in wanted.argmax(1)]
    assert torch.allclose(
        torch.tensor([each["probs"] for each in answer["data"]]), wanted.softmax(1), atol=1e-3
    )
    assert answer["usage"]["prompt_tokens"] == 720 + 5 + 6
    assert torch.allclose(probs(server, "topic", input=texts, use_activation=False), wanted, atol=1e-3)


def test_a_reward_is_raw_for_a_chat_and_for_cut_token_ids(server, model, tokenizer, heads):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    tokens = tokenizer.apply_chat_template(chat, return_dict=False)
    wanted = reference_scores(model, heads["reward"], tokens)
    assert torch.allclose(probs(server, "reward", messages=chat)[0], wanted, atol=1e-3)
    cut = {"input": [*tokens, 7, 8], "truncate_prompt_tokens": len(tokens), "use_activation": True}
    assert torch.allclose(probs(server, "reward", **cut)[0], wanted.sigmoid(), atol=1e-3)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/classify", {"model": "small", "input": "a"}, "no classification head"),
        ("/classify", {"input": "a"}, "no classification head"),
        ("/classify", {"model": "topic"}, "either input or messages"),
        ("/classify", {"model": "topic", "input": []}, "empty"),
        ("/classify", {"model": "topic", "input": [[5], [999]]}, "999"),
        ("/v1/completions", {"model": "topic", "prompt": "a"}, "through /classify"),
    ],
)
def test_a_request_for_the_wrong_task_or_with_no_input_is_refused(server, heads, path, body, cause):
    answer = server.http.post(path, json=body)
    assert answer.status_code == 400 and cause in answer.json()["error"]["message"]


def test_a_trainer_finds_what_it_reads_in_server_info_and_metrics(server):
    config = server.http.get("/server_info", params={"config_format": "json"}).json()["vllm_config"]
    assert (config["model_config"]["dtype"], config["model_config"]["logprobs_mode"]) == (
        "torch.float32",
        "raw_logprobs",
    )
    assert (
        config["lora_config"]["max_lora_rank"] > 512 and config["parallel_config"]["data_parallel_size"] == 1
    )
    metrics = server.http.get("/metrics").text
    assert re.search(r'^vllm:cache_config_info\{.*kv_cache_size_tokens="\d+"', metrics, re.M)
    assert re.search(r"^vllm:kv_cache_usage_perc\{.*\} \S+", metrics, re.M)
    assert "vllm:num_requests_waiting" in {sample.name for sample in server.samples()}


def test_a_pause_holds_a_policy_for_its_new_weights_and_leaves_the_base_model_alone(server, model, adapters):
    def rollout(name):
        body = {"model": name, "prompt": [5, 6], "max_tokens": 3, "logprobs": 2, "return_token_ids": True}
        return server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]

    load(server, "policy", adapters["small"])
    server.http.post("/pause", params={"mode": "keep", "clear_cache": "false"}).raise_for_status()
    with ThreadPoolExecutor(1) as pool:
        try:
            held = pool.submit(rollout, "policy")
            wait_until(lambda: server.metric("lorakeet_admitted_sequences"))
            assert rollout("base") and not held.done()
            assert server.http.get("/is_paused").json() == {"is_paused": True}
            body = {"lora_name": "policy", "lora_path": str(adapters["large"]), "load_inplace": True}
            server.http.post("/v1/load_lora_adapter", json=body).raise_for_status()
        finally:
            server.http.post("/resume").raise_for_status()
    tokens = held.result()["token_ids"]
    wanted = tiny.reference_logprobs(model, adapters["large"], [5, 6, *tokens])[
        range(1, len(tokens) + 1), tokens
    ]
    assert held.result()["logprobs"]["token_logprobs"] == pytest.approx(wanted.tolist(), abs=1e-3)
    server.http.post("/v1/unload_lora_adapter", json={"lora_name": "policy"})
