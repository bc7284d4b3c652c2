"""Ordinary traffic mixed with costly inputs, disconnects, reloads and preemption, on one real server."""

import contextlib
import functools
import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
import torch

from tests.api.script import CITY, events, post_and_read_nothing, user
from tests.support import costly, tiny
from tests.support.processes import children, cpu_seconds, descendants, engine_of, is_gone, is_niced
from tests.support.server import Server, wait_until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
GAUGES = [
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "lorakeet_admitted_sequences",
    "lorakeet_admitted_prompt_tokens",
    "lorakeet_held_bytes",
]


def constrained(**form):
    return {"prompt": "Hi", "structured_outputs": form}


def chat(model, content):
    return {"model": model, "messages": user(content), "max_tokens": 2}


LOOPING_CHAT = CHAT, chat("template", "loop")
SLOW_SCHEMA = COMPLETE, constrained(json=costly.many_properties())
COSTLY = [
    (COMPLETE, constrained(json=costly.ref_chain()) | {"n": 3}, "SIGSEGV"),
    (COMPLETE, constrained(json=costly.HUGE_MULTIPLE), "limit of"),
    (COMPLETE, constrained(regex=costly.NESTED_REPEATS), "limit of"),
    (*LOOPING_CHAT, "limit of 5 s of CPU time"),
    (CHAT, chat("template", "allocate"), "limit of 512 MiB"),
    (CHAT, chat("template", "recurse"), "recursion"),
    (COMPLETE, {"model": "tokenizer", "prompt": "~"}, "limit of"),
    (COMPLETE, {"prompt": [[]] * 2_000_000}, "200,000"),
]


@pytest.fixture(scope="module")
def shared(tmp_path_factory, model, adapters):
    """Its KV cache holds about a third of what a full batch needs."""
    folder = tmp_path_factory.mktemp("soak")
    files = {
        "template": {"chat_template.jinja": costly.TEMPLATE},
        "tokenizer": {"tokenizer.json": costly.exploding_tokenizer(model)},
    }
    folders = adapters | {"reloaded": adapters["small"]}
    folders |= {name: costly.with_files(adapters["small"], folder / name, own) for name, own in files.items()}
    flags = [
        "--allow-runtime-adapters",
        "--max-num-seqs=16",
        "--kv-cache-memory-bytes=160Ki",
        "--lora-modules",
    ]
    with Server(
        model, *flags, *(f"{name}={path}" for name, path in folders.items()), folder=folder
    ) as server:
        yield server
        assert "Traceback" not in server.log


def send_and_leave(server, path, body, seconds):
    with contextlib.suppress(httpx.TimeoutException):
        server.http.post(path, json=body, timeout=seconds)


class Traffic:
    """Each method is one caller's action, and draws its choices from its own seed."""

    def __init__(self, server, adapters):
        self.server, self.adapters, self.answers = server, adapters, []
        self.folders = {None: None}
        for name, folder in adapters.items():
            response = server.http.post(COMPLETE, json={"model": name, "prompt": "a", "max_tokens": 1})
            self.folders[response.headers["x-lorakeet-revision"]] = folder

    def ordinary(self, rng):
        prompt = [rng.randrange(3, 259) for _ in range(rng.randint(1, 60))]
        body = {
            "model": rng.choice(["base", "small", "large", "reloaded"]),
            "prompt": prompt,
            "max_tokens": rng.randint(20, 90),
            "seed": rng.getrandbits(32),
            "priority": rng.randint(-1, 1),
            "stream": rng.random() < 0.5,
            "ignore_eos": True,
            "logprobs": 0,
            "return_tokens_as_token_ids": True,
        }
        response = self.server.http.post(COMPLETE, json=body).raise_for_status()
        chunks = list(events(response)) if body["stream"] else [response.json()]
        scored = [chunk["choices"][0]["logprobs"] for chunk in chunks]
        tokens = [int(name.removeprefix("token_id:")) for each in scored for name in each["tokens"]]
        assert len(tokens) == body["max_tokens"]
        folder = self.folders[response.headers.get("x-lorakeet-revision")]
        assert body["model"] == "reloaded" or folder == self.adapters.get(body["model"])
        self.answers.append((folder, prompt, tokens, [v for each in scored for v in each["token_logprobs"]]))

    def structured(self, rng):
        body = chat(rng.choice(["base", "template", "tokenizer"]), "Where?")
        body |= {"structured_outputs": {"json": CITY}, "max_tokens": 60, "seed": rng.getrandbits(32), "n": 2}
        for choice in self.server.http.post(CHAT, json=body).raise_for_status().json()["choices"]:
            assert json.loads(choice["message"]["content"]) in ({"city": "Oslo"}, {"city": "東京"})

    def disconnect(self, rng):
        long_answer = COMPLETE, {"prompt": "Go on", "max_tokens": 200, "ignore_eos": True, "n": 4}
        path, body = rng.choice([long_answer, long_answer, LOOPING_CHAT, SLOW_SCHEMA])
        send_and_leave(self.server, path, body, rng.uniform(0.01, 0.3))

    def reload(self, rng):
        body = {"lora_name": "reloaded", "lora_path": str(rng.choice([*self.adapters.values()]))}
        self.server.http.post("/v1/load_lora_adapter", json=body | {"load_inplace": True}).raise_for_status()

    def costly(self, path, body, reason):
        response = self.server.http.post(path, json=body)
        assert (response.status_code, reason in response.text) == (400, True), response.text


def test_ordinary_answers_equal_pefts_whatever_other_callers_do(shared, model, adapters):
    rng, traffic = random.Random(0), Traffic(shared, adapters)
    kinds = [traffic.ordinary] * 60 + [traffic.structured, traffic.disconnect] * 12 + [traffic.reload] * 6
    actions = [functools.partial(kind, random.Random(rng.random())) for kind in kinds]
    rng.shuffle(actions)
    for each in COSTLY:
        actions.insert(rng.randrange(len(actions) // 2), functools.partial(traffic.costly, *each))
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda action: action(), actions))

    wait_until(lambda: not any(sample.value for sample in shared.samples() if sample.name in GAUGES))
    assert set(GAUGES) <= {sample.name for sample in shared.samples()}
    assert shared.metric("lorakeet_preemptions_total") > 0
    assert shared.metric("lorakeet_requests_total", result="cancelled") > 0
    assert shared.metric("lorakeet_requests_total", result="error") == 0
    assert len(traffic.answers) == 60
    for folder, prompt, tokens, logprobs in traffic.answers:
        reference = tiny.reference_logprobs(model, folder, prompt + tokens)[len(prompt) - 1 : -1]
        assert (reference[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("path", "body"),
    [LOOPING_CHAT, ("/tokenize", {"model": "template", "messages": user("loop")}), SLOW_SCHEMA],
    ids=["chat", "tokenize", "schema"],
)
def test_costly_work_ends_when_its_caller_leaves(shared, path, body):
    def slow_workers():
        return {
            pid: used
            for pid in descendants(shared.process.pid)
            if (used := cpu_seconds(pid)) and is_niced(pid)
        }

    before, url, data = slow_workers(), urlsplit(shared.url), json.dumps(body).encode()
    with socket.create_connection((url.hostname, url.port)) as caller:
        head = (
            f"POST {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        caller.sendall(head.encode() + data)
        (busy,) = wait_until(
            lambda: [p for p, used in slow_workers().items() if used > before.get(p, 0) + 0.1]
        )
        assert shared.http.post(CHAT, json=chat("template", "Hi")).is_success
    used = 0
    while not is_gone(busy):
        used = max(used, cpu_seconds(busy))
    assert used < before.get(busy, 0) + 4, "it ran on toward its limit"


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"chat_template.jinja": "{{ 'a' * 10**11 }}"}, "limit of 1024 MiB"),
        ({"added_tokens.json": {"a" * 2000: 259}}, "limit of 1,024 characters"),
    ],
)
def test_an_adapter_whose_files_pass_a_limit_is_refused_as_it_loads(
    shared, adapters, tmp_path, files, reason
):
    folder = costly.with_files(adapters["small"], tmp_path / "adapter", files)
    response = shared.http.post("/v1/load_lora_adapter", json={"lora_name": "new", "lora_path": str(folder)})
    assert (response.status_code, reason in response.text) == (400, True), response.text


def test_beside_a_batch_job_that_fills_the_queue_others_are_served_and_it_is_refused(shared):
    batch = {
        "model": "large",
        "prompt": ["Go on"] * 2048,
        "max_tokens": 100,
        "ignore_eos": True,
        "stream": True,
    }
    short = {"prompt": "Hi", "max_tokens": 1}
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(post_and_read_nothing(shared, batch))
        wait_until(lambda: shared.metric("vllm:num_requests_waiting") > 1024)
        stack.enter_context(post_and_read_nothing(shared, batch | {"prompt": ["Go on"] * 16, "priority": 1}))
        wait_until(lambda: shared.metric("lorakeet_admitted_sequences") == 4112)
        refused = shared.http.post(COMPLETE, json=short | {"model": "large"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
        assert shared.http.post("/tokenize", json={"model": "large", "prompt": "Hi"}).is_success
        assert shared.http.post(COMPLETE, json=short | {"model": "small"}).is_success
        # That displaced the batch job's least urgent request, so its own flow has room again.
        assert shared.http.post(COMPLETE, json=short | {"model": "large", "priority": -1}).is_success
        assert shared.metric("vllm:num_requests_waiting") > 1024
    wait_until(lambda: not any(sample.value for sample in shared.samples() if sample.name in GAUGES))


def test_killed_workers_are_replaced_and_health_fails_when_they_cannot_be(shared):
    (fork_server,) = set(children(shared.process.pid)) - {engine_of(shared)}
    assert shared.http.post(CHAT, json=chat("base", "Hi")).is_success
    for pid in children(fork_server):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not children(fork_server))
    assert shared.http.post(CHAT, json=chat("base", "Hi")).is_success
    os.kill(fork_server, signal.SIGKILL)
    wait_until(lambda: shared.http.get("/health").status_code == 503)
