"""How one model, or one adapter, is spoken to: its tokenizer, chat template, defaults and stop tokens."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from lorakeet.api.bodies import Count, Share
from lorakeet.api.text.tokenizer import Tokenizer
from lorakeet.api.text.tool_calls import ToolCallFormat


class GenerationDefaults(BaseModel, frozen=True):
    """The part of generation_config.json that we follow. None is OpenAI's default."""

    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: Share | None = None
    top_k: int | None = None
    min_p: Share | None = None
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    max_new_tokens: int | None = Field(default=None, ge=1)
    eos_token_id: Count | list[Count] | None = None

    @classmethod
    def read(cls, file: Path) -> "GenerationDefaults":
        try:
            return cls.model_validate_json(file.read_text("utf-8-sig")) if file.exists() else cls()
        except ValidationError as error:
            problem = error.errors()[0]
            raise ValueError(": ".join(map(str, [file.name, *problem["loc"][:1], problem["msg"]]))) from None

    @property
    def stop_tokens(self) -> set[int]:
        return {self.eos_token_id} if isinstance(self.eos_token_id, int) else set(self.eos_token_id or ())


@dataclass(frozen=True)
class TextConfig:
    tokenizer: Tokenizer
    templates: dict[str, str]
    """By name, as transformers has them: "default", and for some models "tool_use"."""
    call_format: ToolCallFormat | None
    defaults: GenerationDefaults
    stop_tokens: frozenset[int]

    def template(self, tools: bool) -> str | None:
        return (self.templates.get("tool_use") if tools else None) or self.templates.get("default")
