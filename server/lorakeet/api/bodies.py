"""What the bodies of all routes are made of, and the conversation that every API is translated to.

Null means absent. A field is declared, or listed in `no_effect` or in `refused`. Any other is ignored, and
named in a response header.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar
from urllib.parse import quote

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Json,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from lorakeet.api import limits

T = TypeVar("T")
B = TypeVar("B", bound="Body")

Items = Annotated[list[T], Field(fail_fast=True)]
"""Validation stops at the first bad item: reporting a million of them would take seconds."""
Name = Annotated[str, StringConstraints(min_length=1, max_length=limits.NAME_CHARACTERS)]
ToolName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

NO_STATE = "this server stores no responses or conversations. Send the whole conversation in each request"
_MEDIA = {
    **dict.fromkeys(["image", "image_url", "input_image", "image_embeds"], "images"),
    **dict.fromkeys(["input_audio", "audio_url"], "audio clips"),
    **dict.fromkeys(["input_video", "video_url"], "videos"),
    **dict.fromkeys(["file", "input_file", "document"], "files"),
}


class CheckedTokenIds(list[Any]):
    """Token ids, or lists of them, that the parser has checked. Checking them again would hold the GIL."""


def skip_if_checked(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    return value if isinstance(value, CheckedTokenIds) else handler(value)


def expecting(what: str) -> WrapValidator:
    """Replaces pydantic's error for each member of a union with one plain message."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {what}") from None

    return WrapValidator(validate)


def at_most(entries: int) -> BeforeValidator:
    """pydantic checks a dictionary's length only after it has checked every entry."""

    def validate(value: object) -> object:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"must have at most {entries} entries")
        return value

    return BeforeValidator(validate)


def check_type(value: object, allowed: Collection[str]) -> object:
    """Says why a part, an item or a tool is refused, where pydantic would only list the types it knows."""
    kind = value.get("type") if isinstance(value, dict) else None
    if not isinstance(kind, str) or kind in allowed:
        return value
    if kind in _MEDIA:
        raise ValueError(f"{_MEDIA[kind]} are not supported: this server takes text only")
    raise ValueError(f"the type {kind[:100]!r} is not supported; use {' or '.join(allowed)}")


def of_type(*allowed: str) -> BeforeValidator:
    return BeforeValidator(lambda value: check_type(value, allowed))


def few_parts(*keys: str) -> BeforeValidator:
    """Counts what messages hold under these keys, before validation takes microseconds for each."""

    def validate(messages: object) -> object:
        count = 0
        level = messages[: limits.MESSAGES + 1] if isinstance(messages, list) else []
        for _ in range(2):  # a tool's result is a part that holds parts
            values = [each.get(key) for each in level if isinstance(each, dict) for key in keys]
            level = [part for value in values if isinstance(value, list) for part in value]
            if (count := count + len(level)) > limits.MESSAGE_PARTS:
                raise ValueError(
                    f"must have at most {limits.MESSAGE_PARTS:,} content parts and tool calls in all"
                )
        return messages

    return BeforeValidator(validate)


@dataclass(frozen=True)
class Refusal:
    reason: str
    unless: tuple[object, ...] = ()
    """The values that ask for nothing, and so are accepted."""


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    no_effect: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the answer here, whatever their value."""
    refused: ClassVar[Mapping[str, Refusal]] = {}

    @classmethod
    @functools.cache
    def known_fields(cls) -> frozenset[str]:
        declared = (field.alias or name for name, field in cls.model_fields.items())
        return cls.no_effect.union(declared, cls.refused)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        for name, refusal in cls.refused.items():
            if name in given and given[name] not in refusal.unless:
                problem: Any = {"type": "value_error", "loc": (name,), "ctx": {"error": refusal.reason}}
                raise ValidationError.from_exception_data(cls.__name__, [problem | {"input": None}])
        return given

    def narrowed_to(self, base: type[B], **changes: Any) -> B:
        """A shallow copy that has only the fields of a base class."""
        return base.model_construct(**{name: getattr(self, name) for name in base.model_fields} | changes)


class Lenient(Body):
    """Its unknown fields are not reported: clients send our responses back with what their library added."""


def ignored_header(body: BaseModel, data: object) -> list[tuple[bytes, bytes]]:
    """The response header that names the unknown fields of `data`, from which `body` was validated."""
    names = list(itertools.islice(_unknown_fields(body, data, ""), limits.IGNORED_NAMES + 1))
    # Percent-encoding leaves no line break, comma or space in a name.
    shown = [quote(name, safe="")[: limits.IGNORED_NAME_CHARACTERS] for name in names]
    if len(shown) > limits.IGNORED_NAMES:
        shown[-1] = "..."
    return [(b"x-lorakeet-ignored", ", ".join(shown).encode())] if shown else []


def _unknown_fields(body: object, data: object, path: str) -> Iterator[str]:
    if isinstance(body, list) and isinstance(data, list):
        if body and isinstance(body[0], Body) and not isinstance(body[0], Lenient):
            for number, (item, given) in enumerate(zip(body, data, strict=True)):
                yield from _unknown_fields(item, given, f"{path}{number}.")
    elif isinstance(body, Body) and not isinstance(body, Lenient) and isinstance(data, dict):
        known, fields = body.known_fields(), vars(body)
        for key, value in data.items():
            if key not in known and value is not None:
                yield path + key[: limits.IGNORED_NAME_CHARACTERS]
            elif isinstance(value, dict | list):
                yield from _unknown_fields(fields.get(key), value, f"{path}{key}.")


def _check_schema_text(schema: object) -> object:
    """JSON inside a string escapes the body's limit on values, and parsing it holds the GIL."""
    if isinstance(schema, str) and len(schema) > limits.SCHEMA_TEXT_CHARACTERS:
        raise ValueError(
            f"as a string, a schema may have {limits.SCHEMA_TEXT_CHARACTERS:,} characters at most"
        )
    return schema


Schema = Annotated[
    Json[dict[str, Any]] | dict[str, Any],
    expecting("a JSON schema, or a string that holds one"),
    BeforeValidator(_check_schema_text),
]


class StructuredOutputs(Body):
    """A constraint on the answer. It is vLLM's parameter, and what each API's own is translated to."""

    content: Schema | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1, max_length=limits.STRING_CHOICES)] | None = None
    grammar: str | None = None
    json_object: bool = False
    strict: bool = False
    """Whether a schema that cannot be enforced in full is refused."""

    no_effect = frozenset({"disable_any_whitespace"})
    refused = {
        "disable_additional_properties": Refusal("set additionalProperties in the schema", (False,)),
        "whitespace_pattern": Refusal("JSON always comes on one line. Use a grammar for another layout"),
        "structural_tag": Refusal("structural tags are not supported. Use a grammar, or strict tools"),
    }

    @model_validator(mode="after")
    def _check_one_field(self) -> Self:
        if self.json_object and self.content is None:
            self.content, self.json_object = {"type": "object"}, False
        given = [each for each in (self.content, self.regex, self.choice, self.grammar) if each is not None]
        if len(given) + self.json_object != 1:
            raise ValueError("give one of json, json_object, regex, choice and grammar")
        return self


_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")


class TextPart(Lenient):
    type: Literal["text", "input_text", "output_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def _check_text_parts(content: object) -> object:
    for part in content[: limits.MESSAGE_PARTS] if isinstance(content, list) else ():
        check_type(part, _TEXT_TYPES)
    return content


TextContent = Annotated[
    str | Annotated[Items[TextPart], Field(max_length=limits.MESSAGE_PARTS)],
    expecting(f"a string or a list of up to {limits.MESSAGE_PARTS:,} text parts"),
    BeforeValidator(_check_text_parts),
]


def texts_of(content: str | list[TextPart]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


class CalledFunction(Lenient):
    name: str
    arguments: Annotated[str | dict[str, Any], expecting("a JSON object, or a string that holds one")] = "{}"


class ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextContent = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        default=None, validation_alias=AliasChoices("reasoning", "reasoning_content")
    )
    tool_calls: Items[ToolCall] = Field(default=[], max_length=limits.TOOLS)
    tool_call_id: str | None = None

    refused = {
        "function_call": Refusal("this form is deprecated and not supported. Use tool_calls"),
        "audio": Refusal("audio is not supported: this server takes text only"),
    }

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs content")
        return self


Messages = Annotated[Items[Message], Field(max_length=limits.MESSAGES), few_parts("content", "tool_calls")]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    no_effect = frozenset({"cache_control", "defer_loading"})


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    no_effect = Function.no_effect


class NamedTool(Lenient):
    type: Literal["function"] = "function"
    function: CalledFunction


ToolChoice = Literal["none", "auto", "required"] | NamedTool


class Conversation(Body):
    """What a chat template is given, and which tools the answer may call."""

    messages: Messages = Field(min_length=1)
    tools: Items[Annotated[Tool, of_type("function")]] = Field(default=[], max_length=limits.TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    documents: Items[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    no_effect = frozenset({"media_io_kwargs", "mm_processor_kwargs"})
    refused = {
        "chat_template": Refusal(
            "a request cannot bring a template. Use --chat-template, or put one in an adapter's folder"
        )
    }
