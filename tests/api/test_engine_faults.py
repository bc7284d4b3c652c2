"""What the real front end reports when the engine fails in ways that need a GPU to provoke."""

import resource
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.server import Server

# It starts with a low limit on open files, and with a thread that never ends.
MAIN = """
import resource, threading
from lorakeet import cli
from lorakeet.commands import startup
from lorakeet.engine.client import EngineClient

resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
threading.Thread(target=threading.Event().wait, daemon={daemon}).start()
startup._EXIT_SECONDS = {exit_seconds}
startup.serve.__defaults__ = (lambda: EngineClient("tests.api.failing_engine"),)
cli.main()
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory, model):
    """Started together, since each takes seconds."""
    servers = {}
    for fault in ("driver", "segfault", "nccl", "nan"):
        main = MAIN.format(daemon=fault != "nan", exit_seconds=1 if fault == "nan" else 60)
        servers[fault] = Server(
            model,
            folder=tmp_path_factory.mktemp(fault),
            env={"FAULT": fault, "PYTHONPATH": str(Path(__file__).parents[2]), "LORAKEET_DRAIN_SECONDS": "0"},
            command=[sys.executable, "-c", main],
        )
    yield servers
    for server in servers.values():
        server.stop()


@pytest.mark.parametrize(
    ("fault", "cause"), [("driver", "too old (found version 11040)"), ("segfault", "killed by SIGSEGV")]
)
def test_the_last_log_line_of_a_failed_start_has_the_true_cause(servers, fault, cause):
    assert servers[fault].process.wait(120) == 1
    last_line = servers[fault].log.splitlines()[-1]
    assert cause in last_line and "memory" not in last_line


def test_an_engine_error_is_logged_and_ends_the_server_though_closing_hangs(servers):
    server = servers["nccl"].wait()
    response = server.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "engine_failed")
    assert server.process.wait(60) == 1
    assert "The engine has failed\nTraceback" in server.log
    assert "NCCL error" in server.log.splitlines()[-1]


def test_a_request_that_the_engine_fails_is_a_counted_500(servers):
    server = servers["nan"].wait()
    response = server.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (response.status_code, response.json()["error"]["message"]) == (500, "the logits are NaN")
    assert server.metric("lorakeet_requests_total", result="error") == 1
    assert server.http.get("/health").is_success


def test_more_connections_than_the_soft_limit_on_open_files_are_served(servers):
    server = servers["nan"].wait()
    url = urlsplit(server.url)
    with ExitStack() as stack:
        callers = [
            stack.enter_context(socket.create_connection((url.hostname, url.port))) for _ in range(200)
        ]
        callers[-1].sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert callers[-1].recv(12) == b"HTTP/1.1 200"
    assert len(set(resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE))) == 1


def test_sigterm_ends_a_server_with_a_stuck_thread(servers):
    server = servers["nan"].wait()
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert "without waiting" in server.log
