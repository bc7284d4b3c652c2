"""What every request that uses the engine goes through, whether or not it generates anything.

It is admitted, its model is resolved, and it is counted. Whatever it holds is freed when it ends, is evicted,
or loses its caller.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack

import anyio
from fastapi import Response
from starlette.types import Receive, Scope, Send

from lorakeet.api import limits
from lorakeet.api.admission import MemoryBudget, Ticket
from lorakeet.api.calls import Call, call_of
from lorakeet.api.disconnects import cancel_on_disconnect
from lorakeet.api.errors import ApiError, as_api_error
from lorakeet.api.service import ResolvedModel, Service
from lorakeet.engine.messages import Failed, Generate, SamplingParams

_BODY_COPIES = 3
"""A body stays in memory as bytes, as parsed values and as a rendered prompt."""
_MEMORY_STEP_BYTES = 16 * 1024
"""The memory budget is told of an answer's growth in steps of this size."""
_SEND_BYTES = 64 * 1024
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class AnswerMemory:
    """Tracks the memory of one request's body, and of its answer until that is sent."""

    def __init__(self, budget: MemoryBudget, ticket: Ticket, body_bytes: int) -> None:
        self.answer_bytes = 0
        self._budget = budget
        self._ticket = ticket
        self._body_bytes = body_bytes
        self._reported = 0
        budget.resize(ticket, body_bytes)

    def add(self, size: int) -> None:
        """`size` is negative for what has been sent. Evicts the request if that passes a limit."""
        self.answer_bytes += size
        if self.answer_bytes > limits.ANSWER_BYTES:
            self._ticket.evict(answer_too_large())
        elif abs(self.answer_bytes - self._reported) >= _MEMORY_STEP_BYTES:
            self._reported = self.answer_bytes
            self._budget.resize(self._ticket, self._body_bytes + self.answer_bytes)


def answer_too_large() -> ApiError:
    return ApiError(
        f"the unsent answer takes more than the limit of {limits.ANSWER_BYTES >> 20} MiB of memory, or about "
        f"{limits.ANSWER_BYTES // limits.LOGPROB_BYTES:,} log-probabilities. Stream it and read it as it "
        "comes, or ask for fewer choices, tokens or log-probabilities",
        code="answer_too_large",
    )


class Lifecycle:
    """One request's holdings. Call `admit`, tokenize, call `admit_tokens`, and then send its commands."""

    target: ResolvedModel
    memory: AnswerMemory

    def __init__(
        self, service: Service, call: Call, *, body_bytes: int, priority: int, on_evict: Callable[[], None]
    ) -> None:
        self.service = service
        self.call = call
        self.body_bytes = body_bytes
        self.ticket = Ticket(call.flow, on_evict=on_evict, priority=priority, weight=call.weight)
        self.held = ExitStack()
        """Close it when the engine has finished, which can be before the caller has read the answer."""
        self._priority = priority

    async def admit(self, sequences: int) -> ResolvedModel:
        """Takes places in the queue, and loads the adapter if need be."""
        admission = self.service.admission
        self.service.check_ready()
        if sequences > (capacity := admission.sequences.capacity):
            raise ApiError(f"the request has {sequences} sequences; the server takes {capacity}", "n")
        self.held.callback(admission.leave_queue, self.ticket)
        self.memory = AnswerMemory(admission.memory, self.ticket, _BODY_COPIES * self.body_bytes)
        self.target = await self.call.admit(self.ticket, sequences, self.held)
        return self.target

    async def admit_tokens(self, *, queued: int, prompt_tokens: int, max_tokens: list[int]) -> None:
        """`queued` counts each sequence's copy of its prompt. `max_tokens` has each sequence's."""
        await self.call.reserve(prompt_tokens, max_tokens)
        self.service.admission.prompt_tokens.acquire(self.ticket, queued)

    def command(self, prompt: list[int], sampling: SamplingParams, cache_salt: str | None) -> Generate:
        call = self.call
        return Generate(
            id=self.service.client.new_id(),
            prompt=prompt,
            sampling=sampling,
            adapter=self.target.adapter,
            cache_salt=call.salt(cache_salt),
            flow=call.flow,
            weight=call.weight,
            priority=self._priority,
            tenant=call.owner,
        )

    def error_for(self, failure: Failed) -> ApiError:
        if failure.cause != "engine":
            return ApiError(failure.message)
        if self.service.client.problem():
            # The code tells a gateway that this request may be what stopped the engine.
            return ApiError(failure.message, status=503, code="engine_failed")
        # Not a 503, which invites a retry: NaN logits, say, would recur on another replica.
        return ApiError(failure.message, status=500)


class EngineResponse(Response, ABC):
    """Does its work while it is being sent, so that a disconnect cancels it at any stage."""

    def __init__(
        self, service: Service, *, model: str | None, body_bytes: int, priority: int = 0, user: str = ""
    ) -> None:
        super().__init__()
        self.raw_headers = []
        self._service = service
        self._model = model
        self._body_bytes = body_bytes
        self._priority = priority
        self._user = user
        self._headers_sent = False

    @abstractmethod
    async def serve(self, lifecycle: Lifecycle, send: Send) -> None:
        """Runs the request, records its success with `call.end`, and answers through `send_data`."""

    def error_event(self, failure: ApiError) -> bytes | None:
        """What ends a response that fails after it has begun. None if it is not a stream."""
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = call_of(scope)
        call.begin(self._model, user=self._user)
        evictable = anyio.CancelScope()
        lifecycle = Lifecycle(
            self._service,
            call,
            body_bytes=self._body_bytes,
            priority=self._priority,
            on_evict=evictable.cancel,
        )
        try:
            with cancel_on_disconnect(receive), evictable, lifecycle.held:
                await self.serve(lifecycle, send)
                return
            if lifecycle.ticket.eviction:
                raise lifecycle.ticket.eviction
            return
        except Exception as error:
            failure = as_api_error(error)
            call.end("error" if failure.status_code >= 500 else "rejected")
            if not (self._headers_sent and isinstance(error, ApiError)):
                raise
            last_event = self.error_event(failure)
            # The traceback refers to the answer, which must be freed even if the caller never reads again.
            error.__traceback__ = None
        finally:
            lifecycle.ticket.release()
            call.end("cancelled")
        if last_event:
            await send({"type": "http.response.body", "body": last_event})

    async def send_data(self, send: Send, data: bytes, *, stream: bool = False, last: bool = True) -> None:
        """Sends a JSON body, or some of a stream's events."""
        if not self._headers_sent:
            whole = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
            headers = [*(_STREAM_HEADERS if stream else whole), *self.raw_headers]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._headers_sent = True
        if len(data) <= _SEND_BYTES:
            await send({"type": "http.response.body", "body": data, "more_body": not last})
            return
        # In slices, what a slow caller has not read stays here, where it is counted, not in the transport.
        start, end = 0, -1
        while end < len(data):
            end = start + _SEND_BYTES
            if stream:  # Slices end between events, so that an error event can follow any of them.
                boundary = data.find(b"\n\n", end)
                end = len(data) if boundary < 0 else boundary + 2
            more_body = not last or end < len(data)
            await send({"type": "http.response.body", "body": data[start:end], "more_body": more_body})
            start = end
