"""The request that every API is translated to. It knows no protocol, and can be pickled."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from lorakeet.api import limits
from lorakeet.api.bodies import (
    Body,
    Conversation,
    Count,
    Items,
    Name,
    Penalty,
    Share,
    StructuredOutputs,
    TokenId,
    at_most,
    expecting,
)

StopString = Annotated[str, StringConstraints(max_length=limits.STOP_CHARACTERS)]
StopStrings = Annotated[Items[StopString], Field(max_length=limits.STOP_STRINGS)]


class Options(Body):
    """What every API takes under the same name. A sampling parameter left out takes the model's default."""

    model: Name | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: Share | None = None
    top_k: int | None = Field(default=None, ge=-1)
    min_p: Share | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: Annotated[
        dict[Count, Annotated[float, Field(ge=-100, le=100)]], at_most(limits.LOGIT_BIASES)
    ] = {}
    allowed_token_ids: Annotated[Items[TokenId], Field(min_length=1)] | None = None
    bad_words: Items[StopString] = Field(default=[], max_length=limits.BAD_WORDS)
    structured_outputs: StructuredOutputs | None = None
    stop: Annotated[
        StopString | StopStrings,
        expecting(f"a string or up to {limits.STOP_STRINGS}, of up to {limits.STOP_CHARACTERS} characters"),
    ] = []
    stop_token_ids: Items[TokenId] = Field(default=[], max_length=limits.STOP_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_reasoning: bool = True
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, lt=2**63)
    """-1 keeps as many as leave room for `max_tokens`."""
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: Name | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    """Among the requests for one model, lower values are served first."""
    stream: bool = False
    user: str = ""

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


@dataclass(frozen=True)
class RawPrompts:
    """Prompts that pass through no chat template, as text or as token ids."""

    prompts: list[str | list[int]]
    add_special_tokens: bool
    echo: bool


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    options: Options
    input: RawPrompts | Conversation
    n: int = 1
    logprobs: int | None = None
    """How many alternatives to report for each token of the answer. None reports no log-probabilities."""
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    text_logprobs_only: bool = False
    """Leaves out the log-probabilities of thinking, of tool calls and of the stop token."""
    always_split_reasoning: bool = False
    """Even for the families whose chats keep their raw tags unless --reasoning-parser is given."""
    fit_max_tokens: bool = False
    """A `max_tokens` past the end of the context is lowered, not refused."""
    drop_old_turns: bool = False
    """A conversation that is too long for the context loses its first turns, and is not refused."""
    answer_copies: int = 1
    """How many times a stream repeats the answer. Above 1, what was sent stays in memory."""

    @property
    def sequences(self) -> int:
        return self.n * (len(self.input.prompts) if isinstance(self.input, RawPrompts) else 1)
