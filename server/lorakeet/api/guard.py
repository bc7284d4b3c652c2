"""What a caller's request passes before its route sees it: the key, then the body's size and syntax.

This is a kind of route, since a dependency runs only after the body has been read, and a middleware would
stand in the way of every streamed token.
"""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import Request, Response
from fastapi.routing import APIRoute

from lorakeet.api.errors import ApiError
from lorakeet.api.service import service_of


class _GuardedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            limit = service_of(self).max_body_bytes
            declared = int(self.headers.get("content-length", 0))
            body = bytearray()
            if declared <= limit:
                async for chunk in self.stream():
                    body += chunk
                    if len(body) > limit:
                        break
            if max(declared, len(body)) > limit:
                raise ApiError(f"the body is larger than {limit:,} bytes (--max-body-size)", status=413)
            self._body = bytes(body)
        return self._body

    async def json(self) -> Any:
        """Unlike the standard library, this refuses NaN, lone surrogates and nesting past 200 levels."""
        try:
            body = (await self.body()).removeprefix(codecs.BOM_UTF8)
            return pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None


class GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            service_of(request).keys.check(request.headers.get("authorization", ""))
            return await handle(_GuardedRequest(request.scope, request.receive))

        return guarded
