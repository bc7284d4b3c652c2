"""Every failure as a status and an error object: Anthropic's on its routes, and elsewhere OpenAI's."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lorakeet.api.registry.errors import UnknownAdapterError
from lorakeet.common.errors import LorakeetError
from lorakeet.engine.client import EngineError
from lorakeet.storage.errors import SourceError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class ApiError(HTTPException):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None):
        # A template's error can hold a lone surrogate, which JSON in UTF-8 cannot.
        message = message.encode(errors="replace").decode()
        super().__init__(status, message, _HEADERS.get(status))
        self.param = param
        self.code = code

    def __reduce__(self) -> tuple[object, ...]:
        """Workers pickle their errors. A template's error can quote any amount of text."""
        return ApiError, (self.detail[:2000], self.param, self.status_code, self.code)

    def body(self) -> dict[str, object]:
        default = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status_code, default)
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, object]:
        """`code` is our addition, which the gateway reads."""
        default = "api_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status_code, default)
        error: dict[str, object] = {"type": kind, "message": self.detail, "code": self.code}
        if self.param == "thread":  # With this, Anthropic's tool runner asks again, without a thread.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.detail, status=error.status_code)
        case RequestValidationError():
            return _validation_error(error.errors(), error.body)
        case UnknownAdapterError():
            return ApiError(str(error), "model", 404, "model_not_found")
        case EngineError() | SourceError():
            return ApiError(str(error), status=503)
        case LorakeetError():
            return ApiError(str(error))
    return ApiError("the server has failed; its log says why", status=500)


def _validation_error(problems: Sequence[Mapping[str, Any]], body: object) -> ApiError:
    if isinstance(body, bytes):
        return ApiError("send the body as JSON, with the header `Content-Type: application/json`")
    problem = problems[0]
    param = ".".join(map(str, problem["loc"][1:])) or None
    return ApiError(f"{param or 'the body'}: {problem['msg'].removeprefix('Value error, ')}", param)


def install_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        failure, path = as_api_error(error), request.scope["path"]
        headers = getattr(error, "headers", None) or failure.headers
        if type(error) is HTTPException and error.status_code in (404, 405):  # from the router
            message = (
                f"this server has no route {request.method} {path[:200]}; /openapi.json lists its routes"
            )
            failure = ApiError(message, status=error.status_code, code="unknown_route")
        body = failure.anthropic_body() if path.startswith("/v1/messages") else failure.body()
        return JSONResponse(body, failure.status_code, headers)

    for kind in (HTTPException, RequestValidationError, LorakeetError, Exception):
        app.add_exception_handler(kind, respond)
