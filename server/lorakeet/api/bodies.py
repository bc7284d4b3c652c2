"""The bodies of completion and chat requests. Null means absent, and an unknown parameter is refused."""

import functools
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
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
from lorakeet.engine.messages import MAX_LOGPROBS

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
"""Validation stops at the first bad item: reporting a million of them would take seconds."""
Name = Annotated[str, StringConstraints(min_length=1, max_length=limits.NAME_CHARACTERS)]
ToolName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
TokenId = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]


class CheckedTokenIds(list[Any]):
    """Token ids, or lists of them, that the parser has checked. Checking them again would hold the GIL."""


def skip_if_checked(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    return value if isinstance(value, CheckedTokenIds) else handler(value)


def _expecting(what: str) -> WrapValidator:
    """Replaces pydantic's error for each member of a union with one plain message."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {what}") from None

    return WrapValidator(validate)


def _at_most(entries: int) -> BeforeValidator:
    """pydantic checks a dictionary's length only after it has checked every entry."""

    def validate(value: object) -> object:
        if isinstance(value, dict) and len(value) > entries:
            raise ValueError(f"must have at most {entries} entries")
        return value

    return BeforeValidator(validate)


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    @functools.cache
    def _parameters(cls) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        known = cls._parameters()
        if cls.model_config["extra"] == "ignore" or given.keys() <= known:
            return given
        unknown = next(key for key in given if key not in known)
        # Only the first is reported, so that a body with a million of them is refused as quickly.
        problem: Any = {"type": "value_error", "loc": (unknown[:100],), "input": None}
        raise ValidationError.from_exception_data(
            cls.__name__, [problem | {"ctx": {"error": "this parameter is not supported"}}]
        )


class Lenient(Body):
    """Ignores unknown fields: clients send our responses back with whatever their library added."""

    model_config = ConfigDict(extra="ignore")


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = True
    """Either way, the answer follows the schema."""


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema with the type json_schema, and only then")
        return self


class StructuredOutputs(Body):
    """vLLM's parameter, which can also constrain an answer to a regex or to one of some strings."""

    content: Json[dict[str, Any]] | dict[str, Any] | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1, max_length=limits.STRING_CHOICES)] | None = None

    @model_validator(mode="after")
    def _check_one_field(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of json, regex and choice")
        return self


StopString = Annotated[str, StringConstraints(max_length=limits.STOP_CHARACTERS)]


class Generation(Body):
    """What completions and chats share. A sampling parameter left out takes the model's own default."""

    model: Name | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: Share | None = None
    top_k: int | None = Field(default=None, ge=-1)
    min_p: Share | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: Annotated[
        dict[Count, Annotated[float, Field(ge=-100, le=100)]], _at_most(limits.LOGIT_BIASES)
    ] = {}
    stop: Annotated[
        StopString | Annotated[Items[StopString], Field(max_length=limits.STOP_STRINGS)],
        _expecting(f"a string or up to {limits.STOP_STRINGS}, of up to {limits.STOP_CHARACTERS} characters"),
    ] = []
    stop_token_ids: Items[TokenId] = Field(default=[], max_length=limits.STOP_TOKENS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Name | None = None
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    """Among the requests for one model, lower values are served first."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""

    @model_validator(mode="after")
    def _check_one_constraint(self) -> Self:
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("give response_format or structured_outputs, not both")
        return self

    @property
    def form(self) -> StructuredOutputs | None:
        """The constraint on the answer, from either `response_format` or `structured_outputs`."""
        format = self.response_format
        if not format or format.type == "text":
            return self.structured_outputs
        return StructuredOutputs(
            json=format.json_schema.content if format.json_schema else {"type": "object"}
        )

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class Completion(Generation):
    prompt: Annotated[
        str
        | Items[TokenId]
        | Annotated[Items[str], Field(max_length=limits.PROMPTS)]
        | Annotated[Items[Items[TokenId]], Field(max_length=limits.PROMPTS)],
        Field(union_mode="left_to_right"),
        _expecting(f"a string or a list of token ids, or a list of up to {limits.PROMPTS} of either"),
        WrapValidator(skip_if_checked),
    ]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class CalledFunction(Lenient):
    name: str
    arguments: Annotated[str | dict[str, Any], _expecting("a JSON object, or a string that holds one")] = "{}"


class ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Items[TextPart],
        _expecting("a string or a list of text parts; images, audio and files are not supported"),
    ] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = Field(default=[], max_length=limits.TOOLS)
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if "content" not in self.model_fields_set and self.role not in ("assistant", "tool"):
            raise ValueError(f"a {self.role} message needs content")
        return self


def _check_part_count(messages: object) -> object:
    """Counts the parts before they are validated, which takes microseconds for each."""
    if isinstance(messages, list):
        checked = [each for each in messages[: limits.MESSAGES + 1] if isinstance(each, dict)]
        values = [each.get(key) for each in checked for key in ("content", "tool_calls")]
        if sum(len(value) for value in values if isinstance(value, list)) > limits.MESSAGE_PARTS:
            raise ValueError(
                f"must have at most {limits.MESSAGE_PARTS:,} content parts and tool calls in all"
            )
    return messages


Messages = Annotated[Items[Message], Field(max_length=limits.MESSAGES), BeforeValidator(_check_part_count)]


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Lenient):
    type: Literal["function"] = "function"
    function: CalledFunction


class Conversation(Body):
    """What a chat template is given."""

    messages: Messages = Field(min_length=1)
    tools: Items[Tool] = Field(default=[], max_length=limits.TOOLS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class Chat(Generation, Conversation):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool,
        _expecting('none, auto, required or {"type": "function", "function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    # These are accepted only with values that do not change the answer.
    metadata: dict[str, Any] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: Items[Literal["text"]] = []

    @model_validator(mode="after")
    def _check_logprobs_and_max_tokens(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        return self
