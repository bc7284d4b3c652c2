"""Writes an answer as the content blocks and events of Anthropic's Messages API."""

from pydantic_core import from_json

from lorakeet.api.errors import ApiError
from lorakeet.api.inference.events import Delta, Usage
from lorakeet.api.inference.protocols.base import Answerer, Json, encode
from lorakeet.api.inference.protocols.blocks import Block, BlockWriter, named_event
from lorakeet.api.inference.request import GenerationRequest

_SIGNATURE = "unsigned"
"""Nothing checks it. Some clients send thinking back only if its signature is not empty."""
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesWriter(BlockWriter):
    def __init__(self, request: GenerationRequest, answerer: Answerer, *, id: str) -> None:
        super().__init__(request.options.stream)
        self._max_tokens = request.options.max_tokens
        self._head = {"id": id, "type": "message", "role": "assistant", "model": answerer.name}
        self._content: list[Json] = []
        self._before_text = self._after_text = b""
        """What all the delta events of the open block share."""

    def error(self, failure: ApiError) -> bytes:
        return named_event(failure.anthropic_body())

    def _emit(self, event: Json) -> None:
        self._events.append(named_event(event))

    def _begin(self, usage: Usage) -> None:
        unused = Usage(usage.prompt_tokens, usage.cached_tokens)
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(unused)}
        self._emit({"type": "message_start", "message": self._head | message})

    def _open(self, block: Block) -> None:
        content = _content_block(block, signature="", complete=False)
        self._emit({"type": "content_block_start", "index": block.index, "content_block": content})
        type, key = _DELTAS[block.kind]
        empty = {"type": "content_block_delta", "index": block.index, "delta": {"type": type, key: ""}}
        self._before_text, _, self._after_text = named_event(empty).rpartition(b'""')

    def _extend(self, block: Block, text: str) -> None:
        if self._stream:
            self._events += self._before_text, encode(text), self._after_text
        else:
            block.parts.append(text)

    def _close(self, block: Block, complete: bool) -> None:
        if not self._stream:
            self._content.append(_content_block(block, signature=_SIGNATURE, complete=complete))
            return
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._emit({"type": "content_block_delta", "index": block.index, "delta": delta})
        self._emit({"type": "content_block_stop", "index": block.index})

    def _end(self, delta: Delta, usage: Usage) -> None:
        reason = self._stop_reason(delta, usage)
        stop = {
            "stop_reason": reason,
            "stop_sequence": delta.stopped_by if reason == "stop_sequence" else None,
        }
        if self._stream:
            self._emit({"type": "message_delta", "delta": stop, "usage": _usage(usage)})
            self._emit({"type": "message_stop"})
        else:
            self._events.append(
                encode(self._head | {"content": self._content, "usage": _usage(usage)} | stop)
            )

    def _stop_reason(self, delta: Delta, usage: Usage) -> str:
        if delta.finish == "length":
            return (
                "max_tokens" if usage.output_tokens == self._max_tokens else "model_context_window_exceeded"
            )
        if delta.finish == "tool_calls":
            return "tool_use"
        return "stop_sequence" if isinstance(delta.stopped_by, str) else "end_turn"


def _content_block(block: Block, *, signature: str, complete: bool) -> Json:
    text = "".join(block.parts)
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(text, complete)}


def _input(arguments: str, complete: bool) -> object:
    """Of arguments that were cut short, what is whole: the `anthropic` package reads a stream so too."""
    try:
        return from_json(arguments or "{}", allow_inf_nan=False, allow_partial=not complete)
    except ValueError:
        return {"INVALID_JSON": arguments}


def _usage(usage: Usage) -> Json:
    """Anthropic's `input_tokens` leaves out those that were cached."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
