"""One request through the real gateway and a real server, as an OTLP receiver sees it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.server import wait_until
from tests.tenants.asking import key_of
from tests.tenants.receiver import attributes

TRACE, PARENT = "ab" * 16, "cd" * 8


@pytest.fixture(scope="module")
def gateway(servers, folder, receiver):
    """Its client, with its log as `log`."""
    command = [Path(sys.executable).with_name("lorakeet-operator"), "gateway", "--port=0", "--private-port=0"]
    flags = [f"--servers={servers[0].url}", f"--admin-token-file={folder / 'token'}", "--log-format=json"]
    env = {
        "LORAKEET_OTLP_TRACES_ENDPOINT": receiver.url,
        "LORAKEET_ACCESS_LOG": "true",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    with (log := folder / "gateway.log").open("w") as stream:
        process = subprocess.Popen([*command, *flags], stderr=stream, env=os.environ | env)
    try:
        port = wait_until(lambda: re.search(r"port (\d+);", log.read_text()))[1]
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            client.log = log
            yield client
    finally:
        process.kill()
        process.wait()


def test_spans_continue_the_callers_trace_from_the_gateway_to_decode(gateway, receiver, server):
    headers = key_of("search") | {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "follow-me"}
    body = {"model": "sql", "prompt": "private words", "max_tokens": 3, "ignore_eos": True, "stream": True}
    assert gateway.post("/v1/completions", json=body, headers=headers).headers["X-Request-Id"] == "follow-me"

    def trace():
        found = {
            (service, span.name): span for service, span in receiver.spans if span.trace_id.hex() == TRACE
        }
        return {("lorakeet-gateway", "POST"), ("lorakeet", "POST /v1/completions")} <= found.keys() and found

    spans = wait_until(trace)
    entry, forward = spans["lorakeet-gateway", "POST"], spans["lorakeet-gateway", "forward"]
    request = spans["lorakeet", "POST /v1/completions"]
    parents = [span.parent_span_id for span in (entry, forward, request)]
    assert parents == [bytes.fromhex(PARENT), entry.span_id, forward.span_id]
    stages = [spans["lorakeet", name] for name in ("adapter_load", "tokenize", "queue", "prefill", "decode")]
    assert {span.parent_span_id for span in stages} == {request.span_id}
    times = [at for span in stages for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert (
        times == sorted(times)
        and forward.start_time_unix_nano < times[0] < times[-1] < entry.end_time_unix_nano
    )
    expected = {
        "lorakeet.tenant": "search",
        "lorakeet.request_id": "follow-me",
        "gen_ai.usage.output_tokens": 3,
    }
    assert expected.items() <= attributes(request).items()
    assert "private" not in str(spans)
    wait_until(lambda: b"lorakeet-gateway" in receiver.screen)

    assert "request_id=follow-me" in server.log
    (line,) = (json.loads(line) for line in gateway.log.read_text().splitlines() if "follow-me" in line)
    assert (line["status"], line["pod"], line["attempts"]) == (200, server.url, 1)


def test_the_gateways_public_port_shows_no_metrics_without_a_key(gateway):
    assert gateway.get("/metrics").status_code == 401
    assert gateway.get("/metrics", headers={"Connection": "via"}).status_code == 401
    assert gateway.get("/health").status_code == 200
