"""Servers that are guarded, overloaded, stuck, stopped and killed."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx
import pytest

from lorakeet.common.catalog import Catalog
from tests.api.script import ENDLESS, events, user
from tests.support.processes import engine_of, is_gone
from tests.support.server import LORAKEET, Server, wait_until

SHORT = {"prompt": "Hi", "max_tokens": 2}


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys" / "..data").mkdir(parents=True)
    (folder / "keys" / "team").write_text("\ufefffrom-file\r\n")
    (folder / "keys" / "empty").write_text("\n")
    (folder / "keys" / "two").write_text("one\nanother\n")
    (folder / "keys" / "wide").write_text("wide", "utf-16")
    (folder / "template").write_text("{{ messages[0].content }}!")
    flags = [
        *("--api-key", "first", "second", "--api-keys-dir", folder / "keys", "--catalog", folder / "catalog"),
        *("--max-num-seqs=2", "--max-queued=1", "--engine-timeout=3", "--drain-seconds=0.5"),
        *("--chat-template", folder / "template"),
    ]
    with Server(model, *flags, folder=folder, env={"LORAKEET_LOG_FORMAT": "json"}, api_key="first") as server:
        server.folder = folder
        assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        (folder / "catalog").write_bytes(Catalog(number=1).encode())
        wait_until(lambda: server.http.get("/ready").is_success)
        yield server

        # Whatever is in flight when the time to drain is up ends with an error, not in silence.
        with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
            server.process.terminate()
            assert "error" in list(events(response))[-1]
        assert server.process.wait(60) == 0


def test_the_log_starts_with_the_back_end_memory_and_threads(server):
    start = server.log.partition("Serving")[0]
    for words in (
        "device: cpu",
        "Back end: ",
        "Memory: ",
        "threads per rank: 1",
        "--max-loras is not needed",
    ):
        assert words in start


def test_only_the_engine_holds_torch(server):
    maps = [Path(f"/proc/{pid}/maps").read_text() for pid in (server.process.pid, engine_of(server))]
    assert ["libtorch" in each for each in maps] == [False, True]


def test_every_line_of_a_json_log_is_json(guarded):
    lines = [json.loads(line) for line in guarded.log.splitlines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines)
    assert any("Back end" in line["message"] for line in lines)


def test_every_route_for_callers_needs_a_key_and_probes_do_not(guarded):
    def status(method, path):
        return httpx.request(method, guarded.url + path, content="{", trust_env=False).status_code

    paths = guarded.http.get("/openapi.json").json()["paths"]
    statuses = {path: status(method, path) for path, methods in paths.items() for method in methods}
    assert {path for path, code in statuses.items() if code != 401} == {"/health", "/ready", "/metrics"}
    assert len(statuses) > 8


def test_keys_come_from_flags_and_from_a_folder_that_may_change(guarded):
    def accepted(authorization):
        return guarded.http.get("/v1/models", headers={"Authorization": authorization}).is_success

    assert all(map(accepted, ["Bearer first", "bearer second", "Bearer from-file"]))
    assert not any(map(accepted, ["Bearer", "Bearer firs", "first", "Basic first", "Bearer é".encode()]))
    (guarded.folder / "keys" / "team").write_text("rotated")
    wait_until(lambda: accepted("Bearer rotated"))
    assert not accepted("Bearer from-file")
    assert [guarded.log.count(f"keys/{name} is not used") for name in ("empty", "two", "wide")] == [1, 1, 1]


def test_loading_and_admin_routes_are_off_unless_asked_for(guarded, adapters):
    body = {"lora_name": "a", "lora_path": str(adapters["small"])}
    response = guarded.http.post("/v1/load_lora_adapter", json=body)
    assert (response.status_code, "--allow-runtime-adapters" in response.text) == (404, True)
    assert guarded.http.post("/admin/profile").status_code == 404


def test_bench_asks_for_the_key_and_takes_one_as_it_was_pasted(guarded):
    def bench(*flags):
        sizes = ["--requests=1", "--warmup=0", "--prompts=text", "--prompt-tokens=2", "--output-tokens=2"]
        return subprocess.run(
            [LORAKEET, "bench", guarded.url, *sizes, *flags], capture_output=True, text=True
        )

    assert "wants a valid --api-key" in bench().stderr
    assert bench("--api-key=first\r\n").returncode == 0


def test_a_chat_template_can_be_given(guarded):
    assert guarded.http.post("/tokenize", json={"messages": user("ab")}).json()["count"] == 3


def test_a_full_queue_is_a_429_until_there_is_room(guarded):
    with guarded.http.stream("POST", "/v1/completions", json=ENDLESS | {"n": 3}):
        refused = guarded.http.post("/v1/completions", json=SHORT)
        assert guarded.http.post("/tokenize", json={"prompt": "Hi"}).is_success
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    wait_until(lambda: guarded.http.post("/v1/completions", json=SHORT | {"n": 3}).is_success)
    assert guarded.http.post("/v1/completions", json=SHORT | {"n": 4}).status_code == 400


def test_a_stuck_engine_ends_its_streams_and_fails_health_until_it_moves(guarded):
    with guarded.http.stream("POST", "/v1/completions", json=ENDLESS) as response, frozen(engine_of(guarded)):
        error = list(events(response))[-1]["error"]
        assert (error["code"], "--engine-timeout" in error["message"]) == ("engine_failed", True)
        wait_until(lambda: guarded.http.get("/health").status_code == 503)
        assert guarded.http.get("/ready").status_code == 503
        assert "stuck" in guarded.http.post("/v1/completions", json=SHORT).text
    wait_until(lambda: guarded.http.get("/health").is_success)
    wait_until(lambda: guarded.metric("vllm:num_requests_running") == 0)


def test_the_engine_takes_at_most_two_more_steps_for_a_caller_who_has_left(guarded):
    def count(name, **labels):
        return guarded.metric(f"lorakeet_{name}", **labels)

    cancelled = count("requests_total", result="cancelled")
    with contextlib.ExitStack() as caller:
        caller.enter_context(guarded.http.stream("POST", "/v1/completions", json=ENDLESS))
        with frozen(engine_of(guarded)):
            caller.close()
            wait_until(lambda: count("requests_total", result="cancelled") > cancelled)
            steps = count("step_seconds_count")
    wait_until(lambda: guarded.metric("vllm:kv_cache_usage_perc") == 0)
    # One more was under way when the engine was frozen.
    assert count("step_seconds_count") - steps <= 3


@pytest.fixture(scope="module")
def doomed(tmp_path_factory, model):
    """Started together, since each takes seconds and serves one test."""
    token = tmp_path_factory.mktemp("admin") / "token"
    token.write_text("none")
    servers = [
        Server(model, "--admin-token-file", token, folder=tmp_path_factory.mktemp("doomed")) for _ in range(3)
    ]
    yield list(servers)
    for server in servers:
        server.stop()


def test_sigterm_lets_streams_end_and_turns_new_requests_away(doomed):
    server = doomed.pop().wait()
    engine = engine_of(server)
    pool = ThreadPoolExecutor()
    traces = as_completed([pool.submit(server.http.post, "/admin/profile?steps=1000") for _ in range(2)])
    assert "already" in next(traces).result().text
    with (
        server.http.stream("POST", "/v1/completions", json=ENDLESS),
        server.http.stream("POST", "/v1/completions", json=ENDLESS | {"max_tokens": 200}) as response,
    ):
        server.process.terminate()
        assert "shutting down" in next(traces).result().text
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.post("/v1/completions", json=SHORT).status_code == 503
        assert server.http.get("/health").is_success
        assert list(events(response))[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(60) == 0
    assert is_gone(engine)


def test_when_the_engine_dies_requests_get_an_error_and_the_server_exits(doomed):
    server = doomed.pop().wait()
    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        os.kill(engine_of(server), signal.SIGKILL)
        assert list(events(response))[-1]["error"]["type"] == "server_error"
    assert server.process.wait(60) == 1
    assert "the engine has stopped" in server.log.splitlines()[-1]
    assert "killed by SIGKILL" in server.log.splitlines()[-1]


def test_when_the_front_end_dies_the_engine_ends(doomed):
    server = doomed.pop().wait()
    engine = engine_of(server)
    server.process.kill()
    wait_until(lambda: is_gone(engine))


def last_log_line(model, *flags, folder):
    server = Server(model, *flags, folder=folder)
    try:
        assert server.process.wait(300) == 1
    finally:
        server.stop()
    assert "Traceback" not in server.log
    return server.log.splitlines()[-1]


def test_a_model_that_the_engine_refuses_ends_with_the_reason(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "bert"}))
    assert "bert" in last_log_line(folder, folder=tmp_path)


def test_what_is_wrong_with_the_command_line_ends_it_with_the_reason(model, tmp_path):
    assert "absent" in last_log_line(tmp_path / "absent", folder=tmp_path)
    assert "--chat-template" in last_log_line(model, "--chat-template", tmp_path / "absent", folder=tmp_path)
    assert "error in line 2" in last_log_line(model, "--chat-template", "a\n{% if %}", folder=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in last_log_line(model, "--port", taken.getsockname()[1], folder=tmp_path)
