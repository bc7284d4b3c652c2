"""The checks before a route sees a request: the API key, then the body's size, syntax and fields.

This is a route class, because a dependency runs only after the body has been read, and a middleware would
add work to every streamed token.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from lorakeet.api import parsing
from lorakeet.api.admission import Ticket
from lorakeet.api.bodies import ignored_header
from lorakeet.api.calls import call_of
from lorakeet.api.errors import ApiError, as_api_error
from lorakeet.api.service import service_of

# Bodies are parsed one at a time, to bound memory. Ordinary long prompts do not wait behind huge bodies.
_MEDIUM_BYTES = 512 * 1024
_medium_parser = ThreadPoolExecutor(1, "parser")
_large_parser = ThreadPoolExecutor(1, "parser")


class _GuardedRequest(Request):
    def __init__(self, request: Request, body_type: type[BaseModel] | None) -> None:
        super().__init__(request.scope, request.receive)
        self.ignored_header: list[tuple[bytes, bytes]] = []
        self._body_type = body_type
        self._upload = anyio.CancelScope()
        call = call_of(request.scope)
        self._ticket = Ticket(call.flow or None, on_evict=self._upload.cancel, weight=call.weight)

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            with self._upload:
                self._body = await self._read()
            if self._ticket.eviction:
                raise self._ticket.eviction
        return self._body

    def release(self) -> None:
        self._ticket.release()

    async def json(self) -> Any:
        body = await self.body()
        if parsing.is_quick(body):
            return self._validate(body)
        thread = _medium_parser if len(body) <= _MEDIUM_BYTES else _large_parser
        return await asyncio.get_running_loop().run_in_executor(thread, self._validate, body)

    async def _read(self) -> bytes:
        service = service_of(self)
        limit = service.max_body_bytes
        declared = int(self.headers.get("content-length", 0))
        chunks, size = [], 0
        if declared <= limit:
            async for chunk in self.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    break
                if size > parsing.SMALL_BYTES:
                    service.admission.memory.resize(self._ticket, size)
        if max(declared, size) > limit:
            raise ApiError(f"the body is larger than {limit:,} bytes (--max-body-size)", status=413)
        if size <= _MEDIUM_BYTES:
            return b"".join(chunks)
        # Many uploads can end in one iteration of the loop. On a thread, `join` releases the GIL.
        return await asyncio.get_running_loop().run_in_executor(_large_parser, b"".join, chunks)

    def _validate(self, body: bytes) -> Any:
        """FastAPI would validate on the event loop. It passes an instance of the model through."""
        if self._ticket.eviction:
            raise self._ticket.eviction
        value = parsing.parse(body)
        if not self._body_type:
            return value
        try:
            parsed = self._body_type.model_validate(value)
        except ValidationError as error:
            problems = [each | {"loc": ("body", *each["loc"])} for each in error.errors(include_input=False)]
            raise as_api_error(RequestValidationError(problems)) from None
        self.ignored_header = ignored_header(parsed, value)
        return parsed


class GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        body_type: Any = self.body_field.field_info.annotation if self.body_field else None

        async def guarded(request: Request) -> Response:
            call_of(request.scope).authenticate()
            guarded_request = _GuardedRequest(request, body_type)
            try:
                response = await handle(guarded_request)
                response.raw_headers += guarded_request.ignored_header
                return response
            finally:
                guarded_request.release()

        return guarded
