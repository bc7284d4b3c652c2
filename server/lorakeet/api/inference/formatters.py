"""Formats choices as OpenAI's completion and chat responses.

A streamed choice and a whole one are made from the same deltas by the same code, so they cannot differ.
"""

import secrets
import string
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from lorakeet.api import limits
from lorakeet.api.bodies import Chat, Completion, Generation
from lorakeet.api.inference.choice import Delta, Scored
from lorakeet.api.inference.preprocess import PreparedRequest
from lorakeet.api.text.detokenizer import TokenBytes
from lorakeet.api.text.tool_calls import ToolCallDelta, ToolCallParser

Json = dict[str, Any]

# JSON has no infinity. This is what OpenAI reports for a token that cannot occur.
_MIN_LOGPROB = -9999.0
_SLICE_TOKENS = 16


class ResponseFormatter(Protocol):
    id_prefix: str
    object: str

    def choice(self, delta: Delta) -> Json | None:
        """None if there is nothing to send yet."""


def formatter_for(
    body: Completion | Chat, prepared: PreparedRequest, pieces: TokenBytes
) -> ResponseFormatter:
    return (
        _CompletionFormatter(body, pieces)
        if isinstance(body, Completion)
        else _ChatFormatter(body, prepared, pieces)
    )


def _in_slices(format: Callable[[list[Scored]], Json], scored: list[Scored]) -> Json:
    """Like `format(scored)`, with its lists encoded a slice at a time.

    As dictionaries, a long answer's log-probabilities would take hundreds of megabytes.
    """
    if len(scored) <= _SLICE_TOKENS:
        return format(scored)
    slices: dict[str, list[bytes]] = defaultdict(list)
    for start in range(0, len(scored), _SLICE_TOKENS):
        part = format(scored[start : start + _SLICE_TOKENS])
        for key, value in part.items():
            if value:
                slices[key].append(msgspec.json.encode(value)[1:-1])
    return part | {key: msgspec.Raw(b"[%b]" % b",".join(items)) for key, items in slices.items()}


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


def _token_string(token: int, body: Generation, pieces: TokenBytes) -> str:
    if body.return_tokens_as_token_ids:
        return f"token_id:{token}"
    try:
        return pieces[token].decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in pieces[token])


class _CompletionFormatter:
    id_prefix = "cmpl"
    object = "text_completion"

    def __init__(self, body: Completion, pieces: TokenBytes) -> None:
        self._body = body
        self._pieces = pieces

    def choice(self, delta: Delta) -> Json | None:
        if not (delta.text or delta.scored or delta.finish):
            return None
        logprobs = None if self._body.logprobs is None else _in_slices(self._logprobs, delta.scored)
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish}

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [_token_string(each.token, self._body, self._pieces) for each in scored],
            "token_logprobs": [_finite(each.logprobs.chosen) if each.logprobs else None for each in scored],
            "top_logprobs": [self._top(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        if not scored.logprobs:
            return None
        top: dict[str, float] = {}
        for token, logprob in [*scored.logprobs.top, (scored.token, scored.logprobs.chosen)]:
            top.setdefault(_token_string(token, self._body, self._pieces), _finite(logprob))
        return top


class _ChatFormatter:
    id_prefix = "chatcmpl"

    def __init__(self, body: Chat, prepared: PreparedRequest, pieces: TokenBytes) -> None:
        self.object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        self._pieces = pieces
        self._role_sent: set[int] = set()
        self._parsers = []
        if prepared.call_format:
            names = {tool.function.name for tool in body.tools}
            max_calls = limits.TOOLS if body.parallel_tool_calls else 1
            self._parsers = [ToolCallParser(prepared.call_format, names, max_calls) for _ in range(body.n)]

    def choice(self, delta: Delta) -> Json | None:
        content = delta.text
        finish: str | None = delta.finish
        calls: list[Json] = []
        if self._parsers:
            parser = self._parsers[delta.index]
            content, call_deltas = parser.feed(content, last=finish is not None)
            calls = [self._call(call_delta) for call_delta in call_deltas]
            finish = "tool_calls" if finish == "stop" and parser.calls else finish

        message: Json = {"content": content} if content else {}
        if calls:
            message["tool_calls"] = calls
        if delta.index not in self._role_sent:
            self._role_sent.add(delta.index)
            message = {"role": "assistant", "content": None if calls else "", "refusal": None} | message
        if not (message or delta.scored or finish):
            return None
        return {
            "index": delta.index,
            "delta" if self._body.stream else "message": message,
            "logprobs": _in_slices(self._logprobs, delta.scored) if self._body.logprobs else None,
            "finish_reason": finish,
        }

    def _call(self, call_delta: ToolCallDelta) -> Json:
        call: Json = {"index": call_delta.index} if self._body.stream else {}
        if call_delta.name is None:
            return call | {"function": {"arguments": call_delta.arguments}}
        # Mistral's templates refuse any id but nine letters and digits.
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return call | {
            "id": id,
            "type": "function",
            "function": {"name": call_delta.name, "arguments": call_delta.arguments},
        }

    def _logprobs(self, scored: list[Scored]) -> Json:
        content = [
            self._token(each.token, each.logprobs.chosen)
            | {"top_logprobs": [self._token(*alternative) for alternative in each.logprobs.top]}
            for each in scored
            if each.logprobs
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        text = _token_string(token, self._body, self._pieces)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(self._pieces[token])}
