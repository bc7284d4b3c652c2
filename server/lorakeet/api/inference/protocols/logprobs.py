"""Log-probabilities, in the shapes of OpenAI's APIs and of vLLM's `prompt_logprobs`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from lorakeet.api.inference.events import Scored
from lorakeet.api.inference.protocols.base import Json, encode
from lorakeet.api.text.detokenizer import TokenBytes
from lorakeet.engine.messages import Logprobs

T = TypeVar("T")

# JSON has no infinity. This is what OpenAI reports for a token that cannot occur.
_MIN_LOGPROB = -9999.0
_SLICE_TOKENS = 16


def encode_items(format: Callable[[T], Any], items: Sequence[T]) -> bytes:
    """A JSON list without its brackets, made a slice at a time.

    As dictionaries, a long answer's log-probabilities would take hundreds of megabytes.
    """
    slices = (items[start : start + _SLICE_TOKENS] for start in range(0, len(items), _SLICE_TOKENS))
    return b",".join([encode([format(item) for item in each])[1:-1] for each in slices])


def _json_list(format: Callable[[T], Any], items: Sequence[T]) -> list[Any] | msgspec.Raw:
    if len(items) <= _SLICE_TOKENS:
        return [format(item) for item in items]
    return msgspec.Raw(b"[%b]" % encode_items(format, items))


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


class LogprobsFormatter:
    def __init__(self, pieces: TokenBytes, alternatives: int | None, as_ids: bool = False) -> None:
        """The engine reports more `alternatives` for a prompt that is both echoed and scored."""
        self._pieces = pieces
        self._alternatives = alternatives
        self._as_ids = as_ids

    def for_completion(self, scored: list[Scored]) -> Json:
        return {
            "tokens": _json_list(lambda each: self._string(each.token), scored),
            "token_logprobs": [_finite(each.logprobs.chosen) if each.logprobs else None for each in scored],
            "top_logprobs": _json_list(self._top_by_string, scored),
            "text_offset": [each.offset for each in scored],
        }

    def for_chat(self, scored: list[Scored]) -> Json:
        return {"content": _json_list(self.entry, scored), "refusal": None}

    def for_prompt(self, prompt: list[int], logprobs: list[Logprobs]) -> list[Any] | msgspec.Raw:
        """The first token has None. Each other has its own entry, and then those of the likeliest tokens."""
        return _json_list(
            lambda at: self._top_by_id(prompt[at], logprobs[at - 1]) if at else None, range(len(prompt))
        )

    def entry(self, scored: Scored) -> Json:
        """One token of an answer, as chats and responses have it."""
        assert scored.logprobs
        top = [self._token(*alternative) for alternative in scored.logprobs.top]
        return self._token(scored.token, scored.logprobs.chosen) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._string(token), "logprob": _finite(logprob), "bytes": list(self._pieces[token])}

    def _top_by_string(self, scored: Scored) -> dict[str, float] | None:
        if not (logprobs := scored.logprobs):
            return None
        top: dict[str, float] = {}
        for token, logprob in [*logprobs.top[: self._alternatives], (scored.token, logprobs.chosen)]:
            top.setdefault(self._string(token), _finite(logprob))
        return top

    def _top_by_id(self, chosen: int, logprobs: Logprobs) -> dict[int, Json]:
        ranked = [
            (logprobs.rank, (chosen, logprobs.chosen)),
            *enumerate(logprobs.top[: self._alternatives], 1),
        ]
        return {
            token: {
                "logprob": _finite(logprob),
                "rank": rank,
                "decoded_token": self._pieces[token].decode(errors="replace"),
            }
            for rank, (token, logprob) in ranked
        }

    def _string(self, token: int) -> str:
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self._pieces[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._pieces[token])
