"""The response to a completion or a chat, whole or streamed.

Nothing is sent before the first token. So all that can be refused gets its true status, and a gateway can
still try another replica.
"""

import asyncio
import functools
import time
import uuid
from contextlib import ExitStack

import anyio
import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from lorakeet.api.bodies import Chat, Completion
from lorakeet.api.errors import ApiError, as_api_error
from lorakeet.api.inference.choice import Delta
from lorakeet.api.inference.formatters import Json, ResponseFormatter, formatter_for
from lorakeet.api.inference.preprocess import count_sequences, prepare_request
from lorakeet.api.inference.request_state import RequestState
from lorakeet.api.metrics.serving import RequestMetrics
from lorakeet.api.service import ResolvedModel, Service

_encode = msgspec.json.Encoder().encode

# Writing out more log-probabilities than this on the event loop would show in other streams.
_SCORED_INLINE = 64
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RequestHandler(Response):
    """Does the work as it is sent, so that a caller who leaves cancels it at any stage."""

    def __init__(self, service: Service, body: Completion | Chat) -> None:
        super().__init__()
        self._service = service
        self._request = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, name = self._service, self._request.model
        meter = service.metrics.meter(None if service.is_base(name) else name)
        with anyio.CancelScope() as cancel, ExitStack() as held:
            # The body has been read: all that can still be received is word that the caller has left.
            watch = asyncio.ensure_future(receive())
            watch.add_done_callback(lambda _: cancel.cancel())
            try:
                await self._handle(meter, held, send)
            except Exception as error:
                meter.end("error" if as_api_error(error).status_code >= 500 else "rejected")
                raise
            finally:
                meter.end("cancelled")
                watch.cancel()

    async def _handle(self, meter: RequestMetrics, held: ExitStack, send: Send) -> None:
        service, body = self._service, self._request
        service.reserve(count_sequences(body), held)
        target = await service.resolve(body.model, held)
        meter.follow(target.track)
        prepared = await service.text_configs.run(
            lambda: prepare_request(body, target.text_config, target.bounds)
        )
        state = RequestState(service.client, body, prepared, target, meter, on_end=held.close)
        held.callback(state.abort)
        writer = _ResponseWriter(
            service, body, target, state, formatter_for(body, prepared, target.text_config.tokenizer.pieces)
        )

        first = await writer.next()
        headers = (
            _STREAM_HEADERS
            if body.stream
            else [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(first))]
        )
        if target.adapter:
            headers = [
                *headers,
                (b"x-lorakeet-revision", target.adapter.revision.encode()),
                (b"x-lorakeet-track", target.track.encode()),
            ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        data = first
        try:
            while not state.ended:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                data = await writer.next()
            meter.end("success")
        except ApiError as error:
            meter.end("error")
            data = _event(error.body())
        else:
            data += writer.closing()
        await send({"type": "http.response.body", "body": data})


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % _encode(value)


class _ResponseWriter:
    """A job's news as the bytes of the response."""

    def __init__(
        self,
        service: Service,
        body: Completion | Chat,
        target: ResolvedModel,
        state: RequestState,
        formatter: ResponseFormatter,
    ) -> None:
        self._service = service
        self._body = body
        self._state = state
        self._formatter = formatter
        self._head: Json = {
            "id": f"{formatter.id_prefix}-{uuid.uuid4().hex}",
            "object": formatter.object,
            "created": int(time.time()),
            "model": body.model or service.base_names[0],
        }
        if target.adapter:
            self._head["system_fingerprint"] = target.adapter.revision

    async def next(self) -> bytes:
        deltas = await self._state.take()
        options = self._body.stream_options
        usage = self._usage() if options.continuous_usage_stats or not self._body.stream else None
        if deltas[0].scored and sum(len(delta.scored) for delta in deltas) > _SCORED_INLINE:
            return await self._service.text_configs.run(functools.partial(self._write, deltas, usage))
        return self._write(deltas, usage)

    def closing(self) -> bytes:
        if not self._body.stream:
            return b""
        wanted = self._body.stream_options.include_usage
        usage = _event(self._head | {"choices": [], "usage": self._usage()}) if wanted else b""
        return usage + b"data: [DONE]\n\n"

    def _write(self, deltas: list[Delta], usage: Json | None) -> bytes:
        head = (
            self._head | {"usage": usage} if usage or self._body.stream_options.include_usage else self._head
        )
        if not self._body.stream:
            choices = [
                self._formatter.choice(delta) for delta in sorted(deltas, key=lambda delta: delta.index)
            ]
            return _encode(head | {"choices": choices})
        return b"".join(
            [_event(head | {"choices": [c]}) for delta in deltas if (c := self._formatter.choice(delta))]
        )

    def _usage(self) -> Json:
        state = self._state
        return {
            "prompt_tokens": state.prompt_tokens,
            "completion_tokens": state.completion_tokens,
            "total_tokens": state.prompt_tokens + state.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": state.cached_tokens},
        }
