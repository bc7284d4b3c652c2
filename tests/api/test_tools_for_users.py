"""`lorakeet bench` and `lorakeet profile`."""

import dataclasses
import json
import subprocess
from collections import Counter

import pytest

from lorakeet.commands.bench import report, stream
from lorakeet.commands.bench.workload import Workload, calls
from tests.api.script import ENDLESS
from tests.support.server import LORAKEET, wait_until

WORKLOAD = Workload(
    "completions", "base", ["a", "b", "c"], 0, "uniform", 1, "ids", 4, 4, 100, True, 0, 6000, 8, None
)


def lorakeet(*words):
    return subprocess.run([LORAKEET, *map(str, words)], capture_output=True, text=True, timeout=300)


def test_bench_finds_the_adapters_and_counts_what_the_server_counts(server, tmp_path):
    before = server.metric("lorakeet_generation_tokens_total")
    flags = [
        "--requests=12",
        "--base-share=0.25",
        "--prompt-tokens=20",
        "--output-tokens=8",
        "--vocab-size=259",
    ]
    done = lorakeet("bench", f"{server.url}/v1/", *flags, "--warmup=0", "--output", tmp_path / "figures")
    figures = json.loads((tmp_path / "figures").read_text())
    assert (done.returncode, "TTFT p99" in done.stdout) == (0, True)
    assert set(figures["workload"]["adapters"]) == {"small", "large", "parrot"}
    assert [figures[group]["completed"] for group in ("all", "base", "adapters")] == [12, 3, 9]
    assert figures["all"]["prompt_tokens"] == 12 * 20
    assert figures["all"]["output_tokens"] == server.metric("lorakeet_generation_tokens_total") - before == 96


def test_bench_sends_chat_traffic_with_the_sampling_that_was_asked_for(server, tmp_path):
    flags = [
        "--traffic=chat",
        "--seed=0",
        "--requests=3",
        "--warmup=0",
        "--vocab-size=259",
        "--temperature=0.7",
    ]
    assert (
        lorakeet("bench", server.url, *flags, "--top-k=20", "--output", tmp_path / "figures").returncode == 0
    )
    figures = json.loads((tmp_path / "figures").read_text())
    assert figures["workload"]["sampling"] == {"temperature": 0.7, "top_k": 20}
    bodies = [json.loads(call.body) for call in calls(Workload(**figures["workload"]))]
    assert {(body["temperature"], body["top_k"]) for body in bodies} == {(0.7, 20)}
    assert len({len(body["prompt"]) for body in bodies}) == 3
    assert figures["all"]["prompt_tokens"] == sum(len(body["prompt"]) for body in bodies)
    assert figures["all"]["output_tokens"] == sum(body["max_tokens"] for body in bodies)


def test_bench_reports_failures_and_exits_with_1(server):
    flags = ["--endpoint=chat", "--prompt-tokens=3", "--output-tokens=3", "--requests=4", "--rate=100"]
    done = lorakeet("bench", server.url, *flags, "--adapters", "small", "nobody")
    assert (done.returncode, "2 failed: HTTP 404" in done.stdout) == (1, True)


def test_popularity_and_rate_are_as_asked():
    def shares(**change):
        counts = Counter(call.model for call in calls(dataclasses.replace(WORKLOAD, **change)))
        return {name: count / WORKLOAD.requests for name, count in counts.items()}

    assert shares(base_share=0.1) == {"base": 0.1, "a": 0.3, "b": 0.3, "c": 0.3}
    assert shares(popularity="zipf") == pytest.approx({"a": 6 / 11, "b": 3 / 11, "c": 2 / 11}, abs=0.02)
    assert calls(dataclasses.replace(WORKLOAD, rate=100))[-1].due == pytest.approx(60, rel=0.05)


def test_latencies_are_measured_between_chunks_with_output():
    arrivals = [
        (
            0.1,
            b': comment\r\n\r\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n',
        ),
        (1.0, b'data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: {"choices": [{"del'),
        (2.0, b'ta": {"content": "bcd"}}]}\n\n'),
        (5.0, b'data:{"choices": [{"delta": {"content": "e"}, "finish_reason": "length"}]}\n\n'),
        (5.0, b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}\n\n'),
        (
            5.0,
            b"data: [DONE]\n\n",
        ),
    ]
    outcomes = [stream.read("base", arrivals), stream.read("base", arrivals[:3])]
    figures = report.summarize(outcomes, "base", seconds=10)["base"]
    means = [figures[name]["mean"] for name in ("ttft_ms", "tpot_ms", "itl_ms", "end_to_end_ms")]
    assert means == [1000, 1000, 2000, 5000]
    assert (figures["completed"], figures["failed"], figures["output_tokens_per_second"]) == (1, 1, 0.5)


def test_a_trace_that_nobody_waits_for_does_not_block_the_next(server):
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    for _ in range(2):
        done = lorakeet("profile", server.url, "--admin-token-file", server.token_file, "--timeout=1")
        assert (done.returncode, "Send it requests" in done.stderr) == (1, True)


def test_profile_saves_a_trace_for_the_holder_of_the_admin_token(server, tmp_path):
    with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"model": "small"}):
        flags = ["--admin-token-file", server.token_file, "--steps=3", "--output", tmp_path / "trace"]
        done = lorakeet("profile", server.url, *flags)
    assert done.returncode == 0, done.stderr
    names = {event.get("name", "") for event in json.loads((tmp_path / "trace").read_text())["traceEvents"]}
    assert any(name.startswith("aten::") for name in names)
    assert server.http.post("/admin/profile").status_code == 401
