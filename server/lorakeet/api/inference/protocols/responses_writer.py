"""Writes an answer as the items and events of OpenAI's Responses API."""

import bisect
import time
import uuid

import msgspec

from lorakeet.api.errors import ApiError
from lorakeet.api.inference.events import Delta, Scored, Usage
from lorakeet.api.inference.protocols.base import Answerer, Json, encode
from lorakeet.api.inference.protocols.blocks import Block, BlockWriter, named_event
from lorakeet.api.inference.protocols.logprobs import LogprobsFormatter, encode_items
from lorakeet.api.inference.request import GenerationRequest

STREAMED_COPIES = 4
"""A stream repeats a text when the text ends, and then its part, its item and the response."""

_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENT_PREFIXES = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class ResponsesWriter(BlockWriter):
    def __init__(self, request: GenerationRequest, answerer: Answerer, *, id: str, echoed: Json) -> None:
        """`echoed` has the request's settings, which every copy of the response repeats."""
        super().__init__(request.options.stream)
        self._head = echoed | {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": answerer.name,
            "background": False,
            "store": False,
            "previous_response_id": None,
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._item_id_stem = uuid.uuid4().hex
        self._sequence_number = 0
        self._items: list[Json] = []
        self._delta_start = b""
        """What all the delta events of the open item start with."""
        self._formatter = LogprobsFormatter(answerer.pieces, request.logprobs)
        self._scored: list[Scored] = []
        """Those that no text has taken yet."""
        self._text_length = 0
        self._logprobs: list[bytes] = []
        """The open item's, as parts of a JSON list."""

    def write(self, deltas: list[Delta], usage: Usage, last: bool) -> bytes:
        self._scored += deltas[0].scored
        return super().write(deltas, usage, last)

    def error(self, failure: ApiError) -> bytes:
        """The `openai` package raises an exception only for an event that has the key `error`."""
        fields = {"code": failure.code, "message": failure.detail, "param": failure.param}
        return named_event(
            {"type": "error", "sequence_number": self._sequence_number} | fields | failure.body()
        )

    def _emit(self, event: Json) -> None:
        event["sequence_number"] = self._sequence_number
        self._sequence_number += 1
        self._events.append(named_event(event))

    def _begin(self, usage: Usage) -> None:
        response = msgspec.Raw(encode(self._head | {"status": "in_progress", "output": []}))
        self._emit({"type": "response.created", "response": response})
        self._emit({"type": "response.in_progress", "response": response})

    def _open(self, block: Block) -> None:
        item = self._item(block, "in_progress", None)
        self._emit({"type": "response.output_item.added", "output_index": block.index, "item": item})
        place = self._place(block)
        if block.kind != "call":
            self._emit({"type": "response.content_part.added", **place, "part": self._part(block, "")})
        shared = {"type": f"{_EVENT_PREFIXES[block.kind]}.delta", **place}
        self._delta_start = named_event(shared).removesuffix(b"}\n\n")

    def _extend(self, block: Block, text: str) -> None:
        block.parts.append(text)
        logprobs = b""
        if block.kind == "text":
            self._text_length += len(text)
            logprobs = b',"logprobs":[%b]' % (self._take_logprobs() if self._scored else b"")
        if self._stream:
            rest = b',"delta":%b,"sequence_number":%d}\n\n' % (encode(text), self._sequence_number)
            self._events += self._delta_start, logprobs, rest
            self._sequence_number += 1

    def _take_logprobs(self) -> bytes:
        """Those of the tokens that start within the text so far."""
        count = bisect.bisect_left(self._scored, self._text_length, key=lambda scored: scored.offset)
        taken, self._scored = self._scored[:count], self._scored[count:]
        if entries := encode_items(self._formatter.entry, taken):
            self._logprobs.append(entries)
        return entries

    def _close(self, block: Block, complete: bool) -> None:
        text, block.parts = "".join(block.parts), []
        item = self._item(block, "completed" if complete else "incomplete", text)
        self._items.append(item)
        self._logprobs = []
        if not self._stream:
            return
        place = self._place(block)
        done = {"type": f"{_EVENT_PREFIXES[block.kind]}.done", **place}
        if block.kind == "call":
            self._emit(done | {"name": block.name, "arguments": text})
        else:
            (part,) = item["content"]
            self._emit(done | {key: part[key] for key in ("text", "logprobs") if key in part})
            self._emit({"type": "response.content_part.done", **place, "part": part})
        self._emit({"type": "response.output_item.done", "output_index": block.index, "item": item})

    def _end(self, delta: Delta, usage: Usage) -> None:
        if (
            not self._items and delta.finish != "length"
        ):  # Agents take a response with no message as unfinished.
            self._close(self._next_block("text"), complete=True)
        response = self._head | {"output": self._items, "usage": _usage(usage)}
        if delta.finish == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if self._stream:
            self._emit({"type": f"response.{response['status']}", "response": response})
        else:
            self._events.append(encode(response))

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._item_id_stem}{block.index}"

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block, status: str, text: str | None) -> Json:
        """With no `text`, the item as it starts."""
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": text or ""}
            return item | {"type": "function_call"} | call
        item["content"] = [] if text is None else [self._part(block, text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, block: Block, text: str) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = msgspec.Raw(b"[%b]" % b",".join(self._logprobs))
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }
