"""OpenAI's completions."""

# ruff: noqa: RUF012 (pydantic copies defaults)

from typing import Annotated, Any

from pydantic import Field, WrapValidator

from lorakeet.api import limits
from lorakeet.api.bodies import Count, Items, Refusal, TokenId, expecting, skip_if_checked
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.events import Delta
from lorakeet.api.inference.protocols.base import Answerer, Json, Writer
from lorakeet.api.inference.protocols.choices import ChoicesRequest, ChoicesWriter
from lorakeet.api.inference.request import GenerationRequest, RawPrompts
from lorakeet.api.text.pieces import Text

Prompts = Annotated[
    str
    | Items[TokenId]
    | Annotated[Items[str], Field(max_length=limits.PROMPTS)]
    | Annotated[Items[Items[TokenId]], Field(max_length=limits.PROMPTS)],
    Field(union_mode="left_to_right"),
    expecting(f"a string or a list of token ids, or a list of up to {limits.PROMPTS} of either"),
    WrapValidator(skip_if_checked),
]


def listed(prompts: Any) -> list[str | list[int]]:
    """Any form of `Prompts` as a list of prompts."""
    return [prompts] if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int) else prompts


class Completion(ChoicesRequest):
    prompt: Prompts
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True
    best_of: int | None = None

    refused = {
        **ChoicesRequest.refused,
        "prompt_embeds": Refusal("a prompt is text or token ids"),
        "suffix": Refusal("it is not supported. Write the model's infilling tokens in the prompt", ("",)),
    }

    def translate(self) -> GenerationRequest:
        if self.best_of not in (None, 1, self.n):
            raise ApiError("best_of is not supported, unless it equals n", "best_of")
        return GenerationRequest(
            options=self.options(self.response_format.form, "response_format"),
            input=RawPrompts(listed(self.prompt), self.add_special_tokens, self.echo),
            n=self.n,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
        )

    def writer(self, answerer: Answerer) -> Writer:
        return _CompletionWriter(self, answerer, id_prefix="cmpl-", object="text_completion")


class _CompletionWriter(ChoicesWriter):
    def _body(self, deltas: list[Delta]) -> Json | None:
        choices = []
        for delta in deltas:
            text = "".join([piece.text for piece in delta.pieces if isinstance(piece, Text)])
            about_prompt = self._about_prompt(delta) if delta.prompt else {}
            if text or delta.scored or delta.token_ids or delta.finish or about_prompt:
                wanted = self._request.logprobs is not None
                logprobs = self._logprobs.for_completion(delta.scored) if wanted else None
                choices.append(self._choice(delta, {"text": text, "logprobs": logprobs, **about_prompt}))
        return {"choices": choices} if choices else None
