from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Self

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field, WrapValidator, model_validator

from lorakeet.api import limits
from lorakeet.api.bodies import Body, Conversation, Items, Messages, Name, TokenId, skip_if_checked
from lorakeet.api.calls import call_of
from lorakeet.api.disconnects import cancel_on_disconnect
from lorakeet.api.errors import ApiError
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.inference.preprocess import ModelLimits, check_encodable, plan
from lorakeet.api.inference.protocols.messages import MessagesPrompt
from lorakeet.api.inference.protocols.responses import Responses
from lorakeet.api.inference.request import GenerationRequest
from lorakeet.api.inference.sampling import check_tokens
from lorakeet.api.service import service_of
from lorakeet.api.text.text_config import TextConfig

router = APIRouter(route_class=GuardedRoute)


class Tokenize(Conversation):
    model: Name | None = None
    prompt: str | None = None
    messages: Messages = Field(default=[])
    return_token_strs: bool = False

    no_effect = Conversation.no_effect | {"response_format"}

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        if "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = not self.messages
        return self


class Detokenize(Body):
    model: Name | None = None
    tokens: Annotated[Items[TokenId], WrapValidator(skip_if_checked)]

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if len(self.tokens) > limits.TOKENIZE_CHARACTERS:
            raise ValueError(f"tokens must have at most {limits.TOKENIZE_CHARACTERS:,} items")
        return self


def _encode(text: str, add_special_tokens: bool, text_config: TextConfig) -> list[int]:
    if len(text) > limits.TOKENIZE_CHARACTERS:
        raise ApiError(
            f"the text has more than {limits.TOKENIZE_CHARACTERS:,} characters. Split it", "prompt"
        )
    check_encodable(text, text_config.tokenizer, "prompt")
    return text_config.tokenizer.encode(text, add_special_tokens)


def _tokenize(body: Tokenize, text_config: TextConfig, bounds: ModelLimits) -> bytes:
    text = text_config.render(body) if body.prompt is None else body.prompt
    tokens = _encode(text, body.add_special_tokens, text_config)
    strings = text_config.tokenizer.ids_to_tokens(tokens) if body.return_token_strs else None
    return msgspec.json.encode(
        {
            "count": len(tokens),
            "max_model_len": bounds.context,
            "tokens": tokens,
            "token_strs": strings,
        }
    )


def _detokenize(body: Detokenize, text_config: TextConfig, bounds: ModelLimits) -> bytes:
    check_tokens(body.tokens, bounds.vocabulary, "tokens")
    return msgspec.json.encode({"prompt": text_config.tokenizer.decode(body.tokens)})


def _count(
    request: GenerationRequest, fields: dict[str, str], text_config: TextConfig, bounds: ModelLimits
) -> bytes:
    """Counts the whole prompt, even where the request would have it cut to fit."""
    assert isinstance(request.input, Conversation)
    tokens = _encode(plan(request, request.input, text_config).prompt, False, text_config)
    return msgspec.json.encode({**fields, "input_tokens": len(tokens)})


async def _respond(request: Request, model: str | None, work: Callable[..., bytes]) -> Response:
    """These take no place in the engine's queue, so a full queue does not refuse them."""
    service, call, body_bytes = service_of(request), call_of(request.scope), len(await request.body())
    service.check_ready()
    with cancel_on_disconnect(request.receive), ExitStack() as held:
        target = await call.resolve(model, held)
        data = await service.text_configs.run_in_worker(
            partial(work, bounds=target.bounds), target.text_config, flow=call.flow, body_bytes=body_bytes
        )
        return Response(data, media_type="application/json")
    return Response(status_code=499)  # The caller has left, so this is never sent.


@router.post("/tokenize")
async def tokenize(body: Tokenize, request: Request) -> Response:
    return await _respond(request, body.model, partial(_tokenize, body))


@router.post("/detokenize")
async def detokenize(body: Detokenize, request: Request) -> Response:
    return await _respond(request, body.model, partial(_detokenize, body))


@router.post("/v1/responses/input_tokens")
async def count_response_tokens(body: Responses, request: Request) -> Response:
    work = partial(_count, body.request, {"object": "response.input_tokens"})
    return await _respond(request, body.model, work)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: MessagesPrompt, request: Request) -> Response:
    return await _respond(request, body.model, partial(_count, body.request, {}))
