"""Decides which formats a model's answers are in, from the flags, the chat template and the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lorakeet.api.text.formats.calls import CallFormat
from lorakeet.api.text.formats.names import REASONING_PARSERS, TOOL_PARSERS
from lorakeet.api.text.formats.reasoning import ReasoningFormat
from lorakeet.api.text.formats.registry import CALL_FORMATS, PLAIN_JSON, REASONING_FORMATS
from lorakeet.api.text.probing import ChatTemplate

_RELEASED_FAMILIES = frozenset(
    {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi", "phi3"}
    | {"gemma", "gemma2", "gemma3", "gemma3_text", "deepseek_v2"}
)
"""The model types that release 0.1 served. Its programs find their thinking in a chat's `content`."""


@dataclass(frozen=True)
class ModelFormats:
    calls: CallFormat | None = None
    parses_calls: bool = True
    """If false, only a forced call is a call."""
    reasoning: ReasoningFormat | None = None
    split: Literal["always", "outside_chats", "never"] = "never"

    @property
    def for_forced_calls(self) -> CallFormat:
        return self.calls or PLAIN_JSON

    def splits(self, outside_chats: bool) -> bool:
        return self.split == "always" or (self.split == "outside_chats" and outside_chats)


def choose_formats(
    templates: list[ChatTemplate],
    *,
    tool_parser: str,
    reasoning_parser: str | None,
    model_type: str,
    token_id: Callable[[str], int | None],
) -> ModelFormats:
    """The parsers are as their flags have them. The first template is the one for requests with tools."""
    found_calls = templates[0].call_format if templates else None
    found_reasoning = next(filter(None, (template.reasoning_format for template in templates)), None)
    calls = TOOL_PARSERS.get(tool_parser, found_calls)
    reasoning = REASONING_PARSERS.get(reasoning_parser or "", found_reasoning)
    # vLLM has one name for each of these pairs.
    if calls == "mistral" != found_calls and (
        found_calls == "mistral_args" or token_id("[ARGS]") is not None
    ):
        calls = "mistral_args"
    if reasoning in ("granite", "think") and found_reasoning == "think_response":
        reasoning = found_reasoning
    if "harmony" in (calls, reasoning):  # Its calls and its thinking are messages of one stream.
        calls = reasoning = "harmony"

    keeps_tags = reasoning_parser is None and model_type in _RELEASED_FAMILIES
    return ModelFormats(
        calls=CALL_FORMATS.get(calls or ""),
        parses_calls=tool_parser != "none",
        reasoning=REASONING_FORMATS.get(reasoning or ""),
        split="never"
        if not reasoning or reasoning_parser == "none"
        else "outside_chats"
        if keeps_tags
        else "always",
    )
