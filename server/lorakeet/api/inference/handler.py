"""Runs one completion or chat request, and sends its response, whole or streamed.

Nothing is sent before the first token. So every refusal has its true status, and a gateway can still try
another replica.
"""

import functools
import time
import uuid
from contextlib import ExitStack

import anyio
import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from lorakeet.api import limits, parsing
from lorakeet.api.admission import Ticket
from lorakeet.api.bodies import Chat, Completion
from lorakeet.api.disconnects import cancel_on_disconnect
from lorakeet.api.errors import ApiError, as_api_error
from lorakeet.api.inference.choice import Delta
from lorakeet.api.inference.formatters import Json, ResponseFormatter, formatter_for
from lorakeet.api.inference.preprocess import PreparedRequest, count_sequences, prepare_request
from lorakeet.api.inference.request_state import AnswerMemory, RequestState, answer_too_large, token_bytes
from lorakeet.api.metrics.serving import RequestMetrics
from lorakeet.api.service import ResolvedModel, Service
from lorakeet.api.text.text_config import TextConfig

_encode = msgspec.json.Encoder().encode

# More tokens with log-probabilities than this are formatted on a thread, so that other streams do not wait.
_SCORED_INLINE = 64
_SEND_BYTES = 64 * 1024
_BODY_COPIES = 3
"""A body stays in memory as bytes, as parsed values and as a rendered prompt."""
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class RequestHandler(Response):
    """Does its work while it is being sent, so that a disconnect cancels it at any stage."""

    def __init__(self, service: Service, body: Completion | Chat, body_bytes: int) -> None:
        super().__init__()
        self._service = service
        self._request = body
        self._body_bytes = body_bytes
        self._adapter_name = None if service.is_base(body.model) else body.model
        self._headers_sent = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        metrics = self._service.metrics.for_request(self._adapter_name)
        evictable = anyio.CancelScope()
        ticket = Ticket(self._adapter_name or "", on_evict=evictable.cancel, priority=self._request.priority)
        try:
            with cancel_on_disconnect(receive), evictable, ExitStack() as held:
                await self._handle(metrics, ticket, held, send)
                return
            if ticket.eviction:
                raise ticket.eviction
            return
        except Exception as error:
            failure = as_api_error(error)
            metrics.end("error" if failure.status_code >= 500 else "rejected")
            if not (self._headers_sent and isinstance(error, ApiError)):
                raise
            last_event = _event(failure.body())
            # The traceback refers to the answer, which must be freed even if the caller never reads again.
            error.__traceback__ = None
        finally:
            ticket.release()
            metrics.end("cancelled")
        if self._request.stream:
            await send({"type": "http.response.body", "body": last_event})

    async def _handle(self, metrics: RequestMetrics, ticket: Ticket, held: ExitStack, send: Send) -> None:
        """`held` closes when the engine has finished, which can be before the caller has read the answer."""
        service, body, admission = self._service, self._request, self._service.admission
        service.check_ready()
        sequences = count_sequences(body)
        if sequences > admission.sequences.capacity:
            message = (
                f"the request has {sequences} sequences; the server takes {admission.sequences.capacity}"
            )
            raise ApiError(message, "n")
        held.callback(admission.leave_queue, ticket)
        memory = AnswerMemory(admission.memory, ticket, _BODY_COPIES * self._body_bytes)
        # A made-up name is not a flow, and must not displace requests on its way to a 404.
        is_known = self._adapter_name is None or self._adapter_name in service.registry
        target = None if is_known else await service.resolve(body.model, held)
        admission.sequences.acquire(ticket, sequences)
        target = target or await service.resolve(body.model, held)
        metrics.set_track(target.track)
        prepared = await self._prepare(target)
        _check_answer_size(body, prepared)
        admission.prompt_tokens.acquire(ticket, body.n * sum(len(each.tokens) for each in prepared.prompts))
        state = RequestState(
            client=service.client,
            body=body,
            prepared=prepared,
            target=target,
            metrics=metrics,
            ticket=ticket,
            memory=memory,
            on_end=held.close,
        )
        held.callback(state.abort)
        formatter = formatter_for(body, prepared, target.text_config.tokenizer.pieces)
        writer = _ResponseWriter(service, body, target, state, formatter)

        while True:
            deltas = await state.take()
            ended, taken_bytes = state.ended, memory.answer_bytes
            if deltas[0].scored and sum(len(delta.scored) for delta in deltas) > _SCORED_INLINE:
                data = await service.text_configs.run_in_thread(
                    functools.partial(writer.write, deltas, writer.usage_for_chunk())
                )
            else:
                data = writer.write(deltas, writer.usage_for_chunk())
            del deltas
            if ended:
                metrics.end("success")
                data += writer.closing()
            if not self._headers_sent:
                headers = _headers(body, target, len(data))
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._headers_sent = True
            if len(data) <= _SEND_BYTES:
                await send({"type": "http.response.body", "body": data, "more_body": not ended})
            else:
                await _send_in_slices(data, send, is_stream=body.stream, is_last=ended)
            if ended:
                return
            memory.add(-taken_bytes)

    async def _prepare(self, target: ResolvedModel) -> PreparedRequest:
        body, text_config, text_configs = self._request, target.text_config, self._service.text_configs
        work = functools.partial(prepare_request, body, bounds=target.bounds)
        if isinstance(body, Completion) and _is_plain(body, text_config, self._body_bytes):
            return await text_configs.run_in_thread(functools.partial(work, text_config))
        flow = self._adapter_name or ""
        return await text_configs.run_in_worker(work, text_config, flow=flow, body_bytes=self._body_bytes)


def _is_plain(body: Completion, text_config: TextConfig, body_bytes: int) -> bool:
    """Whether preparing it is certain to be quick, and runs nothing that an adapter's author wrote."""
    if body_bytes <= parsing.SMALL_BYTES and not text_config.tokenizer.digest:
        return True
    return not (body.echo or body.form or isinstance(body.prompts[0], str))


def _check_answer_size(body: Completion | Chat, prepared: PreparedRequest) -> None:
    """Refuses at once what is certain to pass the limit. Other answers are measured as they grow."""
    for_prompts = []
    for prompt in prepared.prompts:
        sampling = prompt.samplings[0]
        echoed = 0 if sampling.prompt_logprobs is None else len(prompt.tokens)
        generated = sampling.max_tokens if body.ignore_eos and not body.stop else sampling.min_tokens
        for_prompts.append((echoed + (0 if body.stream else generated)) * token_bytes(sampling.logprobs))
    if (max(for_prompts) if body.stream else body.n * sum(for_prompts)) > limits.ANSWER_BYTES:
        raise answer_too_large()


def _headers(body: Completion | Chat, target: ResolvedModel, length: int) -> list[tuple[bytes, bytes]]:
    whole = [(b"content-type", b"application/json"), (b"content-length", b"%d" % length)]
    headers = _STREAM_HEADERS if body.stream else whole
    if not target.adapter:
        return headers
    revision, track = target.adapter.revision.encode(), target.track.encode()
    return [*headers, (b"x-lorakeet-revision", revision), (b"x-lorakeet-track", track)]


async def _send_in_slices(data: bytes, send: Send, *, is_stream: bool, is_last: bool) -> None:
    """What a slow caller has not read then stays here, where it is counted, not in the transport."""
    start, end = 0, -1
    while end < len(data):
        end = start + _SEND_BYTES
        if is_stream:  # Slices end between events, so that an error event can follow any of them.
            boundary = data.find(b"\n\n", end)
            end = len(data) if boundary < 0 else boundary + 2
        more_body = not is_last or end < len(data)
        await send({"type": "http.response.body", "body": data[start:end], "more_body": more_body})
        start = end


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % _encode(value)


class _ResponseWriter:
    """Encodes deltas as a JSON response, or as server-sent events."""

    def __init__(
        self,
        service: Service,
        body: Completion | Chat,
        target: ResolvedModel,
        state: RequestState,
        formatter: ResponseFormatter,
    ) -> None:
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

    def usage_for_chunk(self) -> Json | None:
        wanted = self._body.stream_options.continuous_usage_stats or not self._body.stream
        return self._usage() if wanted else None

    def closing(self) -> bytes:
        if not self._body.stream:
            return b""
        wanted = self._body.stream_options.include_usage
        usage = _event(self._head | {"choices": [], "usage": self._usage()}) if wanted else b""
        return usage + b"data: [DONE]\n\n"

    def write(self, deltas: list[Delta], usage: Json | None) -> bytes:
        head = (
            self._head | {"usage": usage} if usage or self._body.stream_options.include_usage else self._head
        )
        if not self._body.stream:
            choices = [self._formatter.choice(delta) for delta in sorted(deltas, key=lambda d: d.index)]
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
