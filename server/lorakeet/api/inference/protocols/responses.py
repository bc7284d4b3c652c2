"""The body of OpenAI's Responses API, without stored state."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import itertools
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lorakeet.api import limits
from lorakeet.api.bodies import (
    NO_STATE,
    Body,
    CalledFunction,
    Conversation,
    Count,
    Function,
    Items,
    Lenient,
    Message,
    NamedTool,
    ReasoningEffort,
    Refusal,
    StructuredOutputs,
    TextContent,
    Tool,
    ToolChoice,
    at_most,
    check_type,
    expecting,
    few_parts,
    of_type,
    texts_of,
)
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.protocols.base import (
    OPENAI_NO_EFFECT,
    OPENAI_REFUSED,
    Answerer,
    ApiRequest,
    Json,
    Writer,
    allowed_tools,
)
from lorakeet.api.inference.protocols.blocks import AssistantTurn
from lorakeet.api.inference.protocols.choices import JsonSchema
from lorakeet.api.inference.protocols.responses_writer import STREAMED_COPIES, ResponsesWriter
from lorakeet.api.inference.request import GenerationRequest


class MessageItem(Lenient):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: TextContent


class ReasoningPart(Lenient):
    text: str


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: Items[ReasoningPart] = []
    summary: Items[ReasoningPart] = []


class CallItem(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = "{}"


class CallOutputItem(Lenient):
    type: Literal["function_call_output"]
    call_id: str
    output: TextContent = ""


Item = MessageItem | ReasoningItem | CallItem | CallOutputItem


def _with_type(item: object) -> object:
    """A message, and a reference to a stored item, may leave their type out."""
    if isinstance(item, dict):
        kind = item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")
        if kind == "item_reference" and "id" in item:
            raise ValueError(f"an item_reference needs a stored item, and {NO_STATE}")
        item = item | {"type": "message" if kind == "item_reference" else kind}
    return check_type(item, ("message", "reasoning", "function_call", "function_call_output"))


def _as_items(input: object) -> object:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


_Items = Items[Annotated[Item, Field(discriminator="type"), BeforeValidator(_with_type)]]


class FunctionTool(Function):
    type: Literal["function"] = "function"

    no_effect = Function.no_effect | {"allowed_callers", "async", "output_schema"}


class FunctionChoice(Body):
    type: Literal["function"]
    name: str


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FunctionChoice] = Field(max_length=limits.TOOLS)


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]

    @property
    def form(self) -> StructuredOutputs | None:
        if self.type == "json_schema":
            return StructuredOutputs(json=self.content, strict=self.strict)
        return StructuredOutputs(json_object=True) if self.type == "json_object" else None


class TextSettings(Body):
    format: TextFormat = TextFormat(type="text")

    no_effect = frozenset({"verbosity"})


class ReasoningSettings(Body):
    effort: ReasoningEffort | None = None

    no_effect = frozenset({"summary", "generate_summary"})
    refused = {
        "context": Refusal("the chat template decides which turns keep their reasoning", ("auto",)),
        "experimental": Refusal(NO_STATE, ({},)),
        "mode": Refusal("a model has one mode here. Use effort", ("standard",)),
    }


class Responses(ApiRequest):
    input: Annotated[
        _Items,
        Field(max_length=limits.MESSAGES),
        few_parts("content", "summary", "output"),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Item]),
    ] = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[Annotated[FunctionTool, of_type("function")]] = Field(default=[], max_length=limits.TOOLS)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | FunctionChoice | AllowedToolsChoice,
        expecting('none, auto, required, {"type": "function", "name": ...} or allowed_tools'),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Items[str] = []
    top_logprobs: Count = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[str, str], at_most(limits.METADATA_ENTRIES)] = {}
    chat_template_kwargs: dict[str, Any] = {}

    no_effect = (ApiRequest.no_effect | OPENAI_NO_EFFECT) - {"metadata"} | {
        "access_programs",
        "background_options",
        "image",
        "max_tool_calls",  # of OpenAI's built-in tools
        "personality",
        "storage_routing",
        "stream_options",
    }
    refused = {
        **ApiRequest.refused,
        **OPENAI_REFUSED,
        "background": Refusal(f"nothing could fetch the result: {NO_STATE}", (False,)),
        "context_management": Refusal('a conversation is never compacted. Use truncation: "auto"', ([],)),
        "conversation": Refusal(NO_STATE),
        "enable_response_messages": Refusal("Harmony's own messages are not returned", (False,)),
        "previous_input_messages": Refusal("Harmony's own messages are not read. Use input", ([],)),
        "previous_response_id": Refusal(NO_STATE),
        "prompt": Refusal("this server stores no prompts. Send the text in instructions and input"),
    }

    def translate(self) -> GenerationRequest:
        max_tokens = self.max_tokens if self.max_output_tokens is None else self.max_output_tokens
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return GenerationRequest(
            options=self.options(self.text.format.form, "text.format", max_tokens=max_tokens),
            input=self._conversation(),
            logprobs=self.top_logprobs if wants_logprobs else None,
            text_logprobs_only=True,
            always_split_reasoning=True,
            fit_max_tokens=True,
            drop_old_turns=self.truncation == "auto",
            answer_copies=STREAMED_COPIES if self.stream else 1,
        )

    def writer(self, answerer: Answerer) -> Writer:
        return ResponsesWriter(self.request, answerer, id=self.response_id("resp_"), echoed=self._echoed())

    def _conversation(self) -> Conversation:
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for is_answer, group in itertools.groupby(self.input, _is_of_answer):
            items = list(group)
            messages += [_answer(items)] if is_answer else map(_other_message, items)
        if not messages:
            raise ApiError("input: give some text, or at least one item", "input")
        tools = [Tool(function=tool.narrowed_to(Function)) for tool in self.tools]
        choice: ToolChoice
        if isinstance(self.tool_choice, AllowedToolsChoice):
            tools = allowed_tools(tools, {tool.name for tool in self.tool_choice.tools})
            choice = self.tool_choice.mode
        elif isinstance(self.tool_choice, FunctionChoice):
            choice = NamedTool(function=CalledFunction(name=self.tool_choice.name))
        else:
            choice = self.tool_choice
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _echoed(self) -> Json:
        """The settings that a response repeats. Schemas are not copied."""
        format, choice = self.text.format, self.tool_choice
        schema = {"name": format.name, "schema": format.content, "strict": format.strict}
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.request.options.max_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "temperature": self.temperature,
            "text": {"format": {"type": format.type} | (schema if format.type == "json_schema" else {})},
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "tools": [vars(tool) for tool in self.tools],
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
            "truncation": self.truncation,
        }


def _is_of_answer(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, CallOutputItem)


def _answer(items: list[Item]) -> Message:
    turn = AssistantTurn()
    for item in items:
        if isinstance(item, MessageItem):
            turn.texts += texts_of(item.content)
        elif isinstance(item, ReasoningItem):
            turn.thoughts += [part.text for part in item.content or item.summary]
        elif isinstance(item, CallItem):
            turn.add_call(item.call_id, item.name, item.arguments)
    return turn.message()


def _other_message(item: Item) -> Message:
    if isinstance(item, CallOutputItem):
        return Message(role="tool", tool_call_id=item.call_id, content=item.output)
    assert isinstance(item, MessageItem)
    return Message(role=item.role, content=item.content)
