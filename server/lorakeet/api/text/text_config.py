"""The tokenizer, chat templates, sampling defaults and stop tokens of the base model or of one adapter."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from lorakeet.api.bodies import Conversation, Count, Share
from lorakeet.api.text import chat
from lorakeet.api.text.model_formats import ModelFormats
from lorakeet.api.text.probing import EFFORTS, ChatTemplate
from lorakeet.api.text.templates import Json
from lorakeet.api.text.tokenizer import Tokenizer


class GenerationDefaults(BaseModel, frozen=True):
    """The fields of generation_config.json that we use. None means OpenAI's default."""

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
    templates: dict[str, ChatTemplate]
    """By name, as transformers has them: "default", and for some models "tool_use"."""
    default_variables: Json
    """For the templates, from --default-chat-template-kwargs."""
    formats: ModelFormats
    defaults: GenerationDefaults
    stop_tokens: frozenset[int]

    def render(self, conversation: Conversation) -> str:
        template = select_template(self.templates, has_tools=bool(conversation.tools))
        return chat.render(conversation, template, self.variables(conversation), self.formats.calls)

    def variables(self, conversation: Conversation) -> Json:
        template = select_template(self.templates, has_tools=bool(conversation.tools))
        reasoning = self.formats.reasoning
        efforts = (reasoning and reasoning.efforts) or (template.efforts if template else EFFORTS)
        requested = chat.requested_variables(conversation, efforts)
        return self.tokenizer.spec.special_tokens | self.default_variables | requested


def select_template(templates: dict[str, ChatTemplate], has_tools: bool) -> ChatTemplate | None:
    return (templates.get("tool_use") if has_tools else None) or templates.get("default")
