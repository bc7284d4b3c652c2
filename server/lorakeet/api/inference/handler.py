"""Runs one request of any API that generates, and sends its response, whole or streamed.

Nothing is sent before the first token. So every refusal has its true status, and a gateway can still try
another replica.
"""

import copy
import functools

from starlette.types import Send

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.lifecycle import EngineResponse, Lifecycle, answer_too_large
from lorakeet.api.inference.plain import is_plain
from lorakeet.api.inference.preprocess import PreparedRequest, prepare_request
from lorakeet.api.inference.protocols.base import Answerer, ApiRequest, Writer
from lorakeet.api.inference.request import GenerationRequest, RawPrompts
from lorakeet.api.inference.request_state import RequestState, prompt_bytes, token_bytes
from lorakeet.api.service import Service

_INLINE_BYTES = 192 * 1024
"""More of an answer than this, by its count in memory, is encoded on a thread so that others do not wait."""


class RequestHandler(EngineResponse):
    def __init__(self, service: Service, body: ApiRequest, body_bytes: int) -> None:
        options = body.request.options
        super().__init__(
            service, model=options.model, body_bytes=body_bytes, priority=options.priority, user=options.user
        )
        self._api_request = body
        self._writer: Writer

    async def serve(self, lifecycle: Lifecycle, send: Send) -> None:
        state = await self._start(lifecycle)
        request, writer, memory = self._api_request.request, self._writer, lifecycle.memory
        stream, kept_bytes = request.options.stream, 0
        while True:
            deltas = await state.take()
            ended, new_bytes = state.ended, memory.answer_bytes - kept_bytes
            if (memory.answer_bytes if ended else new_bytes) > _INLINE_BYTES:
                data = await self._service.text_configs.run_in_thread(
                    functools.partial(writer.write, deltas, copy.copy(state.usage), ended)
                )
            else:
                data = writer.write(deltas, state.usage, ended)
            del deltas
            if request.answer_copies > 1:
                kept_bytes += new_bytes
                new_bytes = 0
            if len(data) > _INLINE_BYTES and len(data) > memory.answer_bytes:  # it echoes the request
                echoed_bytes = len(data) - memory.answer_bytes
                memory.add(echoed_bytes)
                new_bytes += echoed_bytes
                if lifecycle.ticket.eviction:
                    raise lifecycle.ticket.eviction
            if ended:
                lifecycle.call.end("success")
            await self.send_data(send, data, stream=stream, last=ended)
            if ended:
                return
            memory.add(-new_bytes)

    def error_event(self, failure: ApiError) -> bytes | None:
        writer = self._writer
        del self._writer  # It may hold the answer so far.
        return writer.error(failure) if self._api_request.stream else None

    async def _start(self, lifecycle: Lifecycle) -> RequestState:
        service, request = self._service, self._api_request.request
        _check_counts(request, service.client.info.max_logprobs)
        target = await lifecycle.admit(request.sequences)
        prepared = await self._prepare(lifecycle, request)
        _check_answer_size(request, prepared)
        await lifecycle.admit_tokens(
            queued=prepared.queued_tokens,
            prompt_tokens=prepared.prompt_tokens,
            max_tokens=[each.max_tokens for prompt in prepared.prompts for each in prompt.samplings],
        )
        answerer = Answerer(
            name=request.options.model or service.base_names[0],
            revision=target.adapter.revision if target.adapter else None,
            pieces=target.text_config.tokenizer.pieces,
        )
        self._writer = self._api_request.writer(answerer)
        return RequestState(lifecycle, request, prepared)

    async def _prepare(self, lifecycle: Lifecycle, request: GenerationRequest) -> PreparedRequest:
        text_config, text_configs = lifecycle.target.text_config, self._service.text_configs
        work = functools.partial(prepare_request, request, bounds=lifecycle.target.bounds)
        if is_plain(request, text_config, text_configs.base, self._body_bytes):
            return await text_configs.run_in_thread(functools.partial(work, text_config))
        return await text_configs.run_in_worker(
            work, text_config, flow=lifecycle.call.flow, body_bytes=self._body_bytes
        )


def _check_counts(request: GenerationRequest, max_logprobs: int) -> None:
    if request.sequences > limits.SEQUENCES:
        raise ApiError(f"prompts times n is {request.sequences}; the limit is {limits.SEQUENCES}", "n")
    name = "logprobs" if isinstance(request.input, RawPrompts) else "top_logprobs"
    for param, count in ((name, request.logprobs), ("prompt_logprobs", request.prompt_logprobs)):
        if count and count > max_logprobs:
            message = (
                f"{param}: at most {max_logprobs} alternatives are reported (--max-logprobs), not {count}"
            )
            raise ApiError(message, param)


def _check_answer_size(request: GenerationRequest, prepared: PreparedRequest) -> None:
    """Refuses at once what is certain to pass the limit. Other answers are measured as they grow."""
    options, sizes = request.options, []
    is_held = not options.stream or request.answer_copies > 1
    for prompt in prepared.prompts:
        sampling = prompt.samplings[0]
        generated = sampling.max_tokens if options.ignore_eos and not options.stop else sampling.min_tokens
        answer = is_held * generated * token_bytes(request.logprobs) * request.answer_copies
        sizes += [prompt_bytes(request, prompt, number) + answer for number in range(request.n)]
    if (sum(sizes) if is_held else max(sizes)) > limits.ANSWER_BYTES:
        raise answer_too_large()
