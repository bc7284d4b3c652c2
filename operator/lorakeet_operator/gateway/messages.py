"""HTTP helpers: which paths and headers are forwarded, and the gateway's own error responses."""

import json
import posixpath
from collections.abc import Mapping
from urllib.parse import unquote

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
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]
