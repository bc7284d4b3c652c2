"""vLLM's /classify, for adapters with a sequence-classification or reward head."""

import asyncio
import functools
import time
import uuid
from typing import Literal, Self

import msgspec
import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator
from starlette.types import Send

from lorakeet.api import limits
from lorakeet.api.bodies import Conversation, Messages, Name
from lorakeet.api.errors import ApiError
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.inference.lifecycle import EngineResponse, Lifecycle, answer_too_large
from lorakeet.api.inference.preprocess import ModelLimits, prepare_request
from lorakeet.api.inference.protocols.completions import Prompts, listed
from lorakeet.api.inference.request import GenerationRequest, Options, RawPrompts
from lorakeet.api.service import Service, service_of
from lorakeet.api.text.text_config import TextConfig
from lorakeet.engine.messages import Failed, SamplingParams, Scores, Started

router = APIRouter(route_class=GuardedRoute)

_CLASSIFY = SamplingParams(max_tokens=1, classify=True)
_BATCH_TOKENS = 16_384
_BATCH_INTERVAL_SECONDS = 0.002
"""Inputs reach the engine in batches. Encoding and decoding all at once would pause every stream."""


class Classify(Conversation):
    model: Name | None = None
    input: Prompts | None = None
    messages: Messages = Field(default=[])
    add_generation_prompt: bool | None = False
    use_activation: bool | None = None
    activation: bool | None = None
    """The older name of `use_activation`."""
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, lt=2**63)
    truncation_side: Literal["left", "right"] = "right"
    cache_salt: Name | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    user: str = ""

    no_effect = Conversation.no_effect | {"request_id"}

    @model_validator(mode="after")
    def _has_one_kind_of_input(self) -> Self:
        if (self.input is None) == (not self.messages):
            raise ValueError("give either input or messages")
        if "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = not self.messages
        if self.use_activation is None:
            self.use_activation = self.activation
        return self


def _tokenize(
    body: Classify, text_config: TextConfig, bounds: ModelLimits, pad: int | None
) -> list[list[int]]:
    # The engine leaves one place of the context for an output.
    keep = -1 if body.truncate_prompt_tokens == bounds.context else body.truncate_prompt_tokens
    request = GenerationRequest(
        options=Options(max_tokens=1, truncate_prompt_tokens=keep, truncation_side=body.truncation_side),
        input=body.narrowed_to(Conversation)
        if body.messages
        else RawPrompts(listed(body.input), body.add_special_tokens, echo=False),
    )
    inputs = [prompt.tokens for prompt in prepare_request(request, text_config, bounds).prompts]
    # As in transformers, the head reads the last token that is not padding.
    for tokens in inputs:
        while len(tokens) > 1 and tokens[-1] == pad:
            tokens.pop()
    return inputs


def _result(index: int, scores: list[float], use_activation: bool | None) -> dict[str, object]:
    """A reward is raw, and several labels pass through a softmax, unless the caller says otherwise."""
    values = np.array(scores)
    if len(scores) == 1 and use_activation:
        values = np.exp(-np.logaddexp(0, -values))
    elif len(scores) > 1 and use_activation is not False:
        values = np.exp(values - np.logaddexp.reduce(values))
    label = f"LABEL_{np.argmax(scores)}"
    return {"index": index, "label": label, "probs": values.tolist(), "num_classes": len(scores)}


class _Classification(EngineResponse):
    def __init__(self, service: Service, body: Classify, body_bytes: int) -> None:
        super().__init__(
            service, model=body.model, body_bytes=body_bytes, priority=body.priority, user=body.user
        )
        self._body = body
        self._cached_tokens = 0

    async def serve(self, lifecycle: Lifecycle, send: Send) -> None:
        service, body = self._service, self._body
        count = 1 if body.messages else len(listed(body.input))
        target = await lifecycle.admit(count)
        num_labels = service.registry.info(target.adapter.revision).num_labels if target.adapter else 0
        if not num_labels:
            message = "this model has no classification head. Name an adapter that was trained as SEQ_CLS"
            raise ApiError(message, "model")
        if (answer_bytes := count * num_labels * limits.TOKEN_BYTES) > limits.ANSWER_BYTES:
            raise answer_too_large()
        lifecycle.memory.add(answer_bytes)
        inputs = await service.text_configs.run_in_worker(
            functools.partial(_tokenize, body, bounds=target.bounds, pad=service.client.info.pad_token_id),
            target.text_config,
            flow=lifecycle.call.flow,
            body_bytes=self._body_bytes,
        )
        num_tokens = sum(map(len, inputs))
        await lifecycle.admit_tokens(queued=num_tokens, prompt_tokens=num_tokens, max_tokens=[0] * count)
        scores = await self._run(lifecycle, inputs)
        lifecycle.held.close()
        head = {
            "id": f"classify-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model,
            "usage": {
                "prompt_tokens": num_tokens,
                "completion_tokens": 0,
                "total_tokens": num_tokens,
                "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            },
        }

        def encode() -> bytes:
            results = [_result(index, values, body.use_activation) for index, values in enumerate(scores)]
            return msgspec.json.encode(head | {"data": results})

        data = await service.text_configs.run_in_thread(encode)
        lifecycle.call.end("success")
        await self.send_data(send, data)

    async def _run(self, lifecycle: Lifecycle, inputs: list[list[int]]) -> list[list[float]]:
        client = self._service.client
        ends: asyncio.Queue[Scores | Failed] = asyncio.Queue()

        def on_event(num_tokens: int, event: Started | Scores | Failed) -> None:
            if isinstance(event, Started):
                lifecycle.ticket.started = True
                lifecycle.call.started(num_tokens, event.cached_tokens, event.queue_seconds)
                self._cached_tokens += event.cached_tokens
            else:
                ends.put_nowait(event)

        scores: dict[int, list[float]] = {}
        unpaused_tokens = 0
        for tokens in inputs:
            command = lifecycle.command(tokens, _CLASSIFY, self._body.cache_salt)
            client.classify(command, functools.partial(on_event, len(tokens)))
            lifecycle.held.callback(client.abort, command.id)
            scores[command.id] = []
            if (unpaused_tokens := unpaused_tokens + len(tokens) + 128) > _BATCH_TOKENS:
                unpaused_tokens = 0
                await asyncio.sleep(_BATCH_INTERVAL_SECONDS)
        for _ in inputs:
            if isinstance(end := await ends.get(), Failed):
                raise lifecycle.error_for(end)
            scores[end.id] = end.scores
        return list(scores.values())


@router.post("/classify")
async def classify(body: Classify, request: Request) -> Response:
    return _Classification(service_of(request), body, body_bytes=len(await request.body()))
