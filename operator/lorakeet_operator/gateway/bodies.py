"""Buffers request bodies while they may be needed for a retry, within one shared memory limit."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11

from lorakeet_operator.gateway.messages import GatewayError

MAX_BODY_BYTES = 32 << 20
MAX_BUFFERED_BYTES = 128 << 20
SMALL_BYTES = 64 << 10
"""Bodies up to this size are exempt from the shared limit, so that a few large ones cannot block everyone."""
BODY_SECONDS = 60.0


class BodyBuffers:
    def __init__(self) -> None:
        self._buffered_bytes = 0

    @asynccontextmanager
    async def read(self, request: web.BaseRequest) -> AsyncIterator["Body"]:
        _check_size(request.content_length or 0)
        if request.version >= HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = Body(self)
        try:
            body.data = await self._receive(request, body)
            yield body
        finally:
            body.drop()

    def release(self, size: int) -> None:
        self._buffered_bytes -= size

    async def _receive(self, request: web.BaseRequest, body: "Body") -> bytes:
        data = bytearray()  # a list of chunks could take many times the size of a body sent byte by byte
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while chunk := await request.content.readany():
                    data += chunk
                    body.size += len(chunk)
                    self._buffered_bytes += len(chunk)
                    _check_size(body.size)
                    if self._buffered_bytes > MAX_BUFFERED_BYTES and body.size > SMALL_BYTES:
                        raise GatewayError(429, "gateway_full", "the gateway holds too many large requests")
        except TimeoutError:
            message = f"the body did not arrive whole within {BODY_SECONDS:g} s"
            raise GatewayError(400, "incomplete_body", message) from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise GatewayError(400, "incomplete_body", "the body is cut short or wrongly chunked") from None
        return bytes(data)


class Body:
    def __init__(self, owner: BodyBuffers) -> None:
        self.data, self.size, self._owner = b"", 0, owner

    def drop(self) -> None:
        self._owner.release(self.size)
        self.data, self.size = b"", 0


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise GatewayError(413, "request_too_large", f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
