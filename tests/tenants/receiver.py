"""A real OTLP receiver, the OpenTelemetry Collector's as otel-tui embeds it, behind a recording relay.

otel-tui has no API to ask for spans. So the relay decodes those that the receiver has accepted.
"""

import fcntl
import os
import pty
import socket
import struct
import subprocess
import termios
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import wait_until
from tools.programs import program


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Receiver:
    def __init__(self, folder):
        self.spans, self.screen = [], b""
        """Pairs of a service's name and a span; and all that the receiver has drawn."""
        self._port, (self._terminal, inside) = _free_port(), pty.openpty()
        fcntl.ioctl(inside, termios.TIOCSWINSZ, struct.pack("4H", 50, 250, 0, 0))
        flags = [
            "--host=127.0.0.1",
            f"--http={self._port}",
            f"--grpc={_free_port()}",
            "--disable-internal-metrics",
        ]
        self._process = subprocess.Popen(
            ["setsid", "--ctty", program("otel-tui"), *flags],
            stdin=inside,
            stdout=inside,
            stderr=inside,
            env=os.environ | {"TERM": "xterm", "HOME": str(folder)},
        )
        os.close(inside)
        receiver = self

        class Relay(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(receiver._relay(self.path, self.headers["Content-Type"], body))
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        for work in (self._server.serve_forever, self._watch):
            threading.Thread(target=work, daemon=True).start()

    def __enter__(self):
        def listens():
            assert self._process.poll() is None, self.screen
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        wait_until(listens)
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self._process.kill()
        self._process.wait()
        os.close(self._terminal)

    def _watch(self):
        with suppress(OSError):
            while data := os.read(self._terminal, 65536):
                self.screen += data

    def _relay(self, path, content_type, body):
        url, headers = f"http://127.0.0.1:{self._port}{path}", {"Content-Type": content_type}
        status = httpx.post(url, content=body, headers=headers, trust_env=False).status_code
        for group in ExportTraceServiceRequest.FromString(body).resource_spans if status == 200 else ():
            service = attributes(group.resource)["service.name"]
            self.spans += [(service, span) for scope in group.scope_spans for span in scope.spans]
        return status


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}
