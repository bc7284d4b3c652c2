"""What an API implements: a body that translates itself, and a writer of its responses."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import functools
import secrets
import string
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import msgspec
from pydantic import model_validator

from lorakeet.api.bodies import Conversation, Name, Refusal, StructuredOutputs, Tool
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.events import Delta, Usage
from lorakeet.api.inference.request import GenerationRequest, Options
from lorakeet.api.text.detokenizer import TokenBytes

Json = dict[str, Any]

encode = msgspec.json.Encoder().encode

OPENAI_NO_EFFECT = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }
)
"""In a chat and in a response."""
OPENAI_REFUSED = {"moderation": Refusal("this server has no moderation model")}

_NOT_DISAGGREGATED = Refusal("prefill and decode are not disaggregated", ({},))
_NOT_GUIDED = Refusal("vLLM has removed this parameter. Use structured_outputs")


@dataclass(frozen=True)
class Answerer:
    """The model that answers."""

    name: str
    revision: str | None
    """An adapter's."""
    pieces: TokenBytes


class Writer(ABC):
    """Encodes one response. A stream and a whole answer are made from the same deltas, and cannot differ."""

    @abstractmethod
    def write(self, deltas: list[Delta], usage: Usage, last: bool) -> bytes:
        """Server-sent events, or the body of a response that is not streamed, whose one call is the last."""

    @abstractmethod
    def error(self, failure: ApiError) -> bytes:
        """The event that ends a stream which has failed."""


class ApiRequest(Options):
    """A body that asks for a generation. Every API takes vLLM's additions."""

    request_id: Name | None = None

    no_effect = Conversation.no_effect | {
        "length_penalty",  # of beam search
        "mm_payload",
        "return_mm_kwargs",
        "return_token_offsets",
        "routed_experts_prompt_start",
        "session_id",
        "spaces_between_special_tokens",
        "stream_interval",
    }
    refused = {
        **Conversation.refused,
        **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"], _NOT_GUIDED),
        "ec_transfer_params": _NOT_DISAGGREGATED,
        "kv_transfer_params": _NOT_DISAGGREGATED,
        "logprob_token_ids": Refusal("only the likeliest tokens' log-probabilities are reported", ([],)),
        "repetition_detection": Refusal("repetition is not detected. Use a penalty, or max_tokens", ({},)),
        "return_weight_versions": Refusal(
            "an answer has one adapter revision, which is in the header X-Lorakeet-Revision", (False,)
        ),
        "thinking_token_budget": Refusal("thinking has no budget of its own. Use reasoning_effort", (-1,)),
        "use_beam_search": Refusal("beam search is not supported", (False,)),
        "vllm_xargs": Refusal("vLLM's extensions do not run here", ({},)),
        "watermarking": Refusal("answers cannot be watermarked", (False,)),
    }

    @abstractmethod
    def translate(self) -> GenerationRequest: ...

    @abstractmethod
    def writer(self, answerer: Answerer) -> Writer: ...

    @functools.cached_property
    def request(self) -> GenerationRequest:
        return self.translate()

    @model_validator(mode="after")
    def _translate_now(self) -> Self:
        """A large body is validated on a thread, and so is translated there too."""
        _ = self.request
        return self

    def options(self, form: StructuredOutputs | None, form_param: str, **changes: Any) -> Options:
        """`form` is the constraint that the API's own parameter, `form_param`, puts on the answer."""
        if form and self.structured_outputs:
            raise ApiError(f"give {form_param} or structured_outputs, not both", form_param)
        return self.narrowed_to(Options, structured_outputs=form or self.structured_outputs, **changes)

    def response_id(self, prefix: str) -> str:
        return prefix + (self.request_id or uuid.uuid4().hex)


def allowed_tools(tools: list[Tool], names: Collection[str]) -> list[Tool]:
    """For OpenAI's `tool_choice` of the type allowed_tools. The model is told of no others."""
    if missing := set(names) - {tool.function.name for tool in tools}:
        raise ApiError(f"tool_choice allows {min(missing)[:128]!r}, which is not in tools", "tool_choice")
    return [tool for tool in tools if tool.function.name in names]


def new_call_id() -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
