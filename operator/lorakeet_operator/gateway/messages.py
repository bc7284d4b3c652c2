"""HTTP helpers: which paths and headers are forwarded, and the gateway's own error responses."""

import json
import posixpath
from collections.abc import Mapping
from typing import Literal
from urllib.parse import unquote

import msgspec
from aiohttp import web

_HOP_BY_HOP = frozenset(
    "connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding upgrade "  # noqa: SIM905
    "content-length expect".split()
)


class GatewayError(Exception):
    """The gateway answers this request itself, in the servers' format."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})

    def response(self) -> web.Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else {}
        return web.Response(
            status=self.status, text=self.body, content_type="application/json", headers=headers
        )


def is_admin(raw_path: str) -> bool:
    """Matches any spelling of `/admin`: servers percent-decode paths, and a sidecar may normalize them."""
    path = "/" + unquote(raw_path).lower().lstrip("/")
    return any(form.split("/")[1] == "admin" for form in (path, posixpath.normpath(path)))


def is_inference_path(path: str) -> bool:
    """Only these requests are held for a pod, and so scale up from zero. Probes and scrapes must not."""
    return path.startswith("/v1/") or path in ("/tokenize", "/detokenize")


def end_to_end_headers(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Drops the hop-by-hop headers, including those that `Connection` names, such as h2c's settings."""
    dropped = _HOP_BY_HOP.union(name.strip() for name in headers.get("Connection", "").lower().split(","))
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


class _ServerError(msgspec.Struct):
    message: str = ""
    code: str | int | None = None


def unavailable_cause(response: web.StreamResponse) -> Literal["declined", "engine_failed", "sidecar"]:
    """Classifies a pod's 502 or 503. A body that is no OpenAI error is taken for a sidecar's error page."""
    if not (isinstance(response, web.Response) and isinstance(response.body, bytes) and response.body):
        return "declined"
    try:
        error = msgspec.json.decode(response.body, type=dict[str, _ServerError])["error"]
    except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
        return "sidecar"
    # Servers of release 0.1 give no code.
    failed = error.code == "engine_failed" or error.message.startswith("the engine has")
    return "engine_failed" if failed else "declined"
