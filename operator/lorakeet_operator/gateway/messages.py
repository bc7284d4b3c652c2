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


_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class GatewayError(Exception):
    """The gateway answers this request itself, as a server would on its path."""

    def __init__(self, status: int, code: str, message: str, *, should_retry: bool = True) -> None:
        super().__init__(message)
        self.status, self._code = status, code
        self._headers = _HEADERS.get(status, {}) | ({} if should_retry else {"x-should-retry": "false"})

    def response(self, path: str = "") -> web.Response:
        text = json.dumps(self._body(path))
        return web.Response(
            status=self.status, text=text, content_type="application/json", headers=self._headers
        )

    def event(self, path: str) -> bytes:
        """The same, as the last event of a stream."""
        body = self._body(path)
        if path.startswith("/v1/responses"):
            body |= {"type": "error", "code": self._code, "message": str(self), "param": None}
        name = "event: error\n" if "type" in body else ""
        return f"\n\n{name}data: {json.dumps(body)}\n\n".encode()

    def _body(self, path: str) -> dict[str, object]:
        if path.startswith("/v1/messages"):
            default = "api_error" if self.status >= 500 else "invalid_request_error"
            kind = _ANTHROPIC_TYPES.get(self.status, default)
            return {"type": "error", "error": {"type": kind, "message": str(self), "code": self._code}}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "authentication_error" if self.status == 401 else kind
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self._code}}


def is_admin(raw_path: str) -> bool:
    """Matches any spelling of `/admin`: servers percent-decode paths, and a sidecar may normalize them."""
    path = "/" + unquote(raw_path).lower().lstrip("/")
    return any(form.split("/")[1] == "admin" for form in (path, posixpath.normpath(path)))


def is_inference_path(path: str) -> bool:
    """Only these requests are held for a pod, and so scale up from zero. Probes and scrapes must not."""
    return path.startswith("/v1/") or path in ("/tokenize", "/detokenize", "/classify")


def end_to_end_headers(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Drops the hop-by-hop headers, including those that `Connection` names, such as h2c's settings."""
    dropped = _HOP_BY_HOP.union(name.strip() for name in headers.get("Connection", "").lower().split(","))
    return [(name, value) for name, value in headers.items() if name.lower() not in dropped]


class _ServerError(msgspec.Struct):
    message: str = ""
    code: str | int | None = None


class _ErrorBody(msgspec.Struct):
    error: _ServerError


def _server_error(response: web.StreamResponse) -> _ServerError | None:
    """None if the body is neither OpenAI's error nor Anthropic's."""
    if not (isinstance(response, web.Response) and isinstance(response.body, bytes) and response.body):
        return _ServerError()
    try:
        return msgspec.json.decode(response.body, type=_ErrorBody).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def is_tenant_limit(response: web.StreamResponse) -> bool:
    """Such a 429 is the whole deployment's answer, not one pod's."""
    error = _server_error(response)
    return error is not None and error.code == "rate_limit_exceeded"


def unavailable_cause(response: web.StreamResponse) -> Literal["declined", "engine_failed", "sidecar"]:
    """Classifies a pod's 502 or 503. A body that is no OpenAI error is taken for a sidecar's error page."""
    if (error := _server_error(response)) is None:
        return "sidecar"
    # Servers of release 0.1 give no code.
    failed = error.code == "engine_failed" or error.message.startswith("the engine has")
    return "engine_failed" if failed else "declined"
