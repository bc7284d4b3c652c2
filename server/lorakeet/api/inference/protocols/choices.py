"""What OpenAI's completions and chats share: `response_format`, and a response that is a list of choices."""

import time
from abc import abstractmethod
from typing import Any, Literal, Self

import msgspec
from pydantic import Field, model_validator

from lorakeet.api import limits
from lorakeet.api.bodies import Body, Count, Schema, StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.events import Delta, Usage
from lorakeet.api.inference.protocols.base import Answerer, ApiRequest, Json, Writer, encode
from lorakeet.api.inference.protocols.logprobs import LogprobsFormatter
from lorakeet.api.text.pieces import Text


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    no_effect = frozenset({"include_obfuscation"})


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: Schema | None = None
    """With json_object, the schema as TGI's clients send it."""
    content: Schema | None = Field(default=None, alias="schema")
    """The same, as llama.cpp's send it."""

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema with the type json_schema, and only then")
        if (self.value or self.content) and self.type != "json_object":
            raise ValueError("give value or schema only with the type json_object")
        return self

    @property
    def form(self) -> StructuredOutputs | None:
        if self.json_schema:
            return StructuredOutputs(json=self.json_schema.content, strict=self.json_schema.strict)
        if self.type == "json_object":
            return StructuredOutputs(json=self.value or self.content or {"type": "object"})
        return None


class ChoicesRequest(ApiRequest):
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class ChoicesWriter(Writer):
    def __init__(self, body: ChoicesRequest, answerer: Answerer, *, id_prefix: str, object: str) -> None:
        self._request = body.request
        self._stream = body.stream
        self._stream_options = body.stream_options
        self._logprobs = LogprobsFormatter(
            answerer.pieces, body.request.logprobs, body.return_tokens_as_token_ids
        )
        self._prompt_logprobs = LogprobsFormatter(answerer.pieces, body.prompt_logprobs)
        self._head: Json = {
            "id": body.response_id(id_prefix),
            "object": object,
            "created": int(time.time()),
            "model": answerer.name,
        }
        if answerer.revision:
            self._head["system_fingerprint"] = answerer.revision
        extras = body.return_token_ids or body.stream_options.continuous_usage_stats
        self._is_plain = not extras and body.request.logprobs is None
        self._around_text: dict[int, tuple[bytes, bytes]] = {}
        """For each choice, what comes before and after the text in a chunk that has nothing else."""

    @abstractmethod
    def _body(self, deltas: list[Delta]) -> Json | None:
        """`choices`, and whatever else goes with them. None if there is nothing to send yet."""

    def write(self, deltas: list[Delta], usage: Usage, last: bool) -> bytes:
        if not self._stream:
            body = self._body(sorted(deltas, key=lambda delta: delta.index))
            return encode(self._head | (body or {}) | {"usage": _usage(usage)})
        events: list[bytes] = []
        for delta in deltas:
            text_only = self._is_plain and len(delta.pieces) == 1 and not (delta.prompt or delta.finish)
            if text_only and isinstance(piece := delta.pieces[0], Text):  # nearly every chunk
                before, after = self._around_text.get(delta.index) or self._cut_chunk(delta.index, usage)
                events += before, encode(piece.text), after
            else:
                events.append(self._chunk(delta, usage))
        if last:
            if self._stream_options.include_usage:
                events.append(_event(self._head | {"choices": [], "usage": _usage(usage)}))
            events.append(b"data: [DONE]\n\n")
        return b"".join(events)

    def _chunk(self, delta: Delta, usage: Usage) -> bytes:
        options = self._stream_options
        if not (body := self._body([delta])):
            return b""
        if options.continuous_usage_stats or options.include_usage:
            body["usage"] = _usage(usage) if options.continuous_usage_stats else None
        return _event(self._head | body)

    def _cut_chunk(self, index: int, usage: Usage) -> tuple[bytes, bytes]:
        chunk = self._chunk(Delta(index, [Text("?")], [], [], None, None), usage)
        before, _, after = chunk.rpartition(b'"?"')
        self._around_text[index] = before, after
        return before, after

    def error(self, failure: ApiError) -> bytes:
        return _event(failure.body())

    def _choice(self, delta: Delta, fields: Json) -> Json:
        """Adds the fields that both APIs have."""
        fields["index"], fields["finish_reason"] = delta.index, delta.finish
        if delta.stopped_by is not None:
            fields["stop_reason"] = delta.stopped_by
        if self._request.return_token_ids:
            fields["token_ids"] = delta.token_ids
        return fields

    def _about_prompt(self, delta: Delta) -> Json:
        """vLLM's fields, for a choice's first delta."""
        fields: Json = {}
        if delta.prompt and self._request.return_token_ids:
            fields["prompt_token_ids"] = msgspec.Raw(encode(delta.prompt))
        if delta.prompt and delta.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs.for_prompt(delta.prompt, delta.prompt_logprobs)
        return fields


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % encode(value)


def _usage(usage: Usage) -> Json:
    fields: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens:
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields
