"""What a request yields, whichever API it came through: typed pieces for each choice, and usage."""

from typing import Literal

from msgspec import Struct

from lorakeet.api.text.pieces import Piece
from lorakeet.engine.messages import Logprobs

Finish = Literal["stop", "length", "tool_calls"]


class Scored(Struct):
    """A token with its log-probabilities, and the index in the choice's text at which it starts."""

    token: int
    logprobs: Logprobs | None
    """None for the first token of a prompt."""
    offset: int


class Delta(Struct):
    """A choice's output since its last delta. A response that is not streamed has one for each choice."""

    index: int
    pieces: list[Piece]
    """Text, reasoning and tool calls, in order. Neighbouring texts of one kind are joined."""
    scored: list[Scored]
    token_ids: list[int]
    """Empty unless the request asks for them."""
    finish: Finish | None
    stopped_by: str | int | None
    """The request's own stop string or stop token, if one ended the choice."""
    prompt: list[int] | None = None
    """In a choice's first delta."""
    prompt_logprobs: list[Logprobs] | None = None
    """Likewise, if the request asks for them: one for each token after the prompt's first."""


class Usage(Struct):
    """Of the whole request, so far. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int = 0
    """Among the prompt tokens."""
    output_tokens: int = 0
    reasoning_tokens: int = 0
    """Among the output tokens."""
