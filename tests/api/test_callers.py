"""Callers that leave, or do not read."""

import json
import socket
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import pytest

from tests.api.script import ENDLESS, post_and_read_nothing
from tests.support.server import wait_until


@pytest.mark.parametrize("stream", [True, False])
def test_a_caller_who_leaves_frees_the_engine(server, stream):
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    cancelled = server.metric("lorakeet_requests_total", result="cancelled")
    with post_and_read_nothing(server, ENDLESS | {"stream": stream, "n": 3}):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 3)
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("lorakeet_requests_total", result="cancelled") == cancelled + 1


def test_a_stop_string_frees_the_engine(server):
    before = server.metric("lorakeet_step_seconds_count")
    assert server.http.post("/v1/completions", json=ENDLESS | {"stop": "a"}).is_success
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("lorakeet_step_seconds_count") - before < ENDLESS["max_tokens"]


def test_a_caller_who_does_not_read_holds_nothing_and_loses_nothing(server):
    """The answer is some 15 MB, far more than the sockets' buffers take."""
    options = {"n": 32, "max_tokens": 600, "logprobs": 20, "stream_options": {"include_usage": True}}
    wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
    before = server.metric("lorakeet_generation_tokens_total")
    with post_and_read_nothing(server, ENDLESS | options) as caller:
        wait_until(lambda: server.metric("lorakeet_generation_tokens_total") == before + 32 * 600)
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).is_success
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        lines = caller.makefile("rb").read().splitlines()
    *chunks, _ = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 32 * 600


def test_a_caller_who_leaves_halfway_through_its_body_is_no_error(server):
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port)) as caller:
        caller.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{")
    assert server.http.get("/health").is_success
    assert "Traceback" not in server.log


def test_a_caller_who_offers_http2_as_java_does_is_answered(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "HTTP2-Settings": "AAEAAEAA", "Upgrade": "h2c"}
    for _ in range(2):
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}, headers=offer).is_success


def test_headers_without_end_are_cut_off(server):
    assert server.http.get("/health", headers={"Cookie": "a" * 200_000}).is_success
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port)) as caller:
        caller.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(256 * 1024 + 1, b"a"))
        assert b"larger than 262,144 bytes" in caller.makefile("rb").read()


def exchange(server, *packets):
    """Returns the head and the body of the response, which ends when the server closes the connection."""
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port), timeout=60) as caller:
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for packet in packets:
            caller.sendall(packet)
            server.http.get("/health")  # The server reads the packet meanwhile.
        head, _, body = caller.makefile("rb").read().partition(b"\r\n\r\n")
    return head, body


@pytest.mark.parametrize("packet_size", [1, 7, 1000])
def test_an_upgrade_is_declined_in_any_spelling_and_in_any_packets(server, packet_size):
    body = b'{"prompt":\r\n\r\n"upgrade: h2c"}'
    request = (
        b"POST /tokenize HTTP/1.1\r\nupstream: 1\r\nconnection: close, upgrade\r\nuPgrade:h2c, TLS/1.2\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )
    packets = [request[start : start + packet_size] for start in range(0, len(request), packet_size)]
    assert json.loads(exchange(server, *packets)[1])["count"] == len("upgrade: h2c")


def test_a_stream_to_an_http_1_0_client_is_not_chunked(server):
    data = json.dumps(ENDLESS | {"max_tokens": 5}).encode()
    request = b"POST /v1/completions HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    head, body = exchange(server, request % len(data) + data)
    assert b"chunked" not in head and body.endswith(b"data: [DONE]\n\n")
    assert all(event.startswith(b"data: ") for event in body.split(b"\n\n")[:-1])


@pytest.mark.parametrize(("path", "status"), [("/v1/completions", 413), ("/v1/nothing", 404)])
def test_urllib_gets_the_refusal_of_a_body_that_it_is_still_sending(server, path, status):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        opener.open(server.url + path, data=b" " * 30_000_000)
    assert refusal.value.code == status and "error" in json.load(refusal.value)


def test_a_caller_who_asks_before_sending_an_oversized_body_is_refused_at_once(server):
    request = (
        b"POST /tokenize HTTP/1.1\r\nConnection: close\r\nExpect: 100-continue\r\nContent-Length: 99999999"
    )
    assert exchange(server, request + b"\r\n\r\n")[0].startswith(b"HTTP/1.1 413")


def test_a_caller_who_never_reads_is_cut_off_at_the_limit_on_answers(server):
    rejected = server.metric("lorakeet_requests_total", result="rejected")
    body = ENDLESS | {"prompt": "a" * 2000, "max_tokens": 9, "echo": True, "n": 32, "logprobs": 20}
    with post_and_read_nothing(server, body) as caller:
        wait_until(lambda: server.metric("lorakeet_requests_total", result="rejected") > rejected)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        assert b"limit of 64 MiB" in caller.makefile("rb").read()[-1000:]
