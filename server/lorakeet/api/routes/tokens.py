from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Self

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from lorakeet.api import limits
from lorakeet.api.bodies import Body, Conversation, Items, Messages, Name, TokenId
from lorakeet.api.errors import ApiError
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.inference.preprocess import check_encodable, check_tokens
from lorakeet.api.service import ResolvedModel, service_of

router = APIRouter(route_class=GuardedRoute)


class Tokenize(Conversation):
    model: Name | None = None
    prompt: str | None = None
    messages: Messages = Field(default=[])
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        if "add_special_tokens" not in self.model_fields_set:
            self.add_special_tokens = not self.messages
        return self


class Detokenize(Body):
    model: Name | None = None
    tokens: Items[TokenId] = Field(max_length=limits.TOKENIZE_CHARACTERS)


def _json(value: object) -> Response:
    """Uses msgspec, because the json module would hold the GIL ten times as long."""
    return Response(msgspec.json.encode(value), media_type="application/json")


def _tokenize(body: Tokenize, target: ResolvedModel) -> Response:
    tokenizer = target.text_config.tokenizer
    text = target.text_config.render(body) if body.prompt is None else body.prompt
    if len(text) > limits.TOKENIZE_CHARACTERS:
        raise ApiError(
            f"the text has more than {limits.TOKENIZE_CHARACTERS:,} characters. Split it", "prompt"
        )
    check_encodable(text, tokenizer, "prompt")
    tokens = tokenizer.encode(text, body.add_special_tokens)
    strings = tokenizer.ids_to_tokens(tokens) if body.return_token_strs else None
    return _json(
        {
            "count": len(tokens),
            "max_model_len": target.bounds.context,
            "tokens": tokens,
            "token_strs": strings,
        }
    )


def _detokenize(body: Detokenize, target: ResolvedModel) -> Response:
    check_tokens(body.tokens, target.bounds, "tokens")
    return _json({"prompt": target.text_config.tokenizer.decode(body.tokens)})


async def _respond(
    request: Request, model: str | None, work: Callable[[ResolvedModel], Response]
) -> Response:
    service = service_of(request)
    with ExitStack() as held:
        service.reserve(1, held)
        target = await service.resolve(model, held)
        return await service.text_configs.run(lambda: work(target))


@router.post("/tokenize")
async def tokenize(body: Tokenize, request: Request) -> Response:
    return await _respond(request, body.model, partial(_tokenize, body))


@router.post("/detokenize")
async def detokenize(body: Detokenize, request: Request) -> Response:
    return await _respond(request, body.model, partial(_detokenize, body))
