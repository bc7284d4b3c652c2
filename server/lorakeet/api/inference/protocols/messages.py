"""The body of Anthropic's Messages API."""

# ruff: noqa: RUF012 (pydantic copies defaults)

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
    ToolName,
    few_parts,
    of_type,
    texts_of,
)
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.protocols.base import Answerer, ApiRequest, Writer, encode
from lorakeet.api.inference.protocols.blocks import AssistantTurn
from lorakeet.api.inference.protocols.messages_writer import MessagesWriter
from lorakeet.api.inference.request import GenerationRequest, StopStrings

_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code's first system block. It is not for the model, and would defeat the prefix cache."""


class TextBlock(Lenient):
    type: Literal["text"]
    text: str


class ThinkingBlock(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextContent = ""
    is_error: bool = False


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_BLOCK_TYPES = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[ContentBlock, Field(discriminator="type"), of_type(*_BLOCK_TYPES)]],
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[ContentBlock]),
    ]


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False

    no_effect = Function.no_effect | {"allowed_callers", "eager_input_streaming"}

    def tool(self) -> Tool:
        description = self.description
        if self.input_examples:
            examples = encode(self.input_examples).decode()
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return Tool(
            function=Function(
                name=self.name, description=description, parameters=self.input_schema, strict=self.strict
            )
        )


class ToolSettings(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @property
    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return NamedTool(function=CalledFunction(name=self.name))
        return "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str = ""

    no_effect = frozenset({"budget_tokens"})


class OutputFormat(Body):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None

    refused = {"task_budget": Refusal("only max_tokens bounds an answer")}


class Metadata(Lenient):
    user_id: str = ""


class MessagesPrompt(ApiRequest):
    """The body of count_tokens, which needs no `max_tokens`."""

    messages: Annotated[Items[Turn], Field(min_length=1, max_length=limits.MESSAGES), few_parts("content")]
    system: TextContent = ""
    stop_sequences: StopStrings = []
    tools: Items[Annotated[CustomTool, of_type("custom")]] = Field(default=[], max_length=limits.TOOLS)
    tool_choice: ToolSettings = ToolSettings(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    metadata: Metadata = Metadata()
    chat_template_kwargs: dict[str, Any] = {}

    no_effect = ApiRequest.no_effect | {
        "billing_policy",
        "cache_control",
        "context_management",  # It lets a server shorten a history. This one reads all of it, or refuses it.
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",  # for when a model's policy declines to answer
        "inference_geo",
        "server_timeout_minutes",
        "service_tier",
        "speed",
    }
    refused = {
        **ApiRequest.refused,
        "compaction": Refusal("a conversation is never compacted"),
        "container": Refusal("this server runs no tools of its own"),
        "mcp_servers": Refusal("this server calls no MCP servers. List their tools in tools", ([],)),
        "resumption": Refusal(NO_STATE, ({"type": "disabled"},)),
        "thread": Refusal(NO_STATE),
    }

    def translate(self) -> GenerationRequest:
        if self.stop and self.stop_sequences:
            raise ApiError("give stop_sequences or stop, not both", "stop_sequences")
        format = self.output_config.format or self.output_format
        options = self.options(
            StructuredOutputs(json=format.content) if format else None,
            "output_config.format",
            stop=self.stop_sequences or self.stop,
            user=self.metadata.user_id,
            include_reasoning=self.include_reasoning
            and not (self.thinking and self.thinking.display == "omitted"),
        )
        return GenerationRequest(
            options=options, input=self._conversation(), always_split_reasoning=True, fit_max_tokens=True
        )

    def writer(self, answerer: Answerer) -> Writer:
        return MessagesWriter(self.request, answerer, id=self.response_id("msg_"))

    def _conversation(self) -> Conversation:
        system = [text for text in texts_of(self.system) if text and not text.startswith(_BILLING_HEADER)]
        messages = [Message(role="system", content="\n".join(system))] if system else []
        for number, turn in enumerate(self.messages):
            messages += [_answer(turn, number)] if turn.role == "assistant" else _other_messages(turn, number)
        last = messages[-1]
        is_prefill = last.role == "assistant" and not last.tool_calls
        if is_prefill and not last.content and len(messages) > 1:
            messages, is_prefill = messages[:-1], False
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        return Conversation(
            messages=messages,
            tools=[tool.tool() for tool in self.tools],
            tool_choice=self.tool_choice.choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.output_config.effort,
            continue_final_message=is_prefill,
            chat_template_kwargs=thinking | self.chat_template_kwargs,
        )


class Messages(MessagesPrompt):
    max_tokens: Count


def _answer(turn: Turn, number: int) -> Message:
    answer = AssistantTurn()
    for block in turn.content:
        if isinstance(block, TextBlock):
            answer.texts.append(block.text)
        elif isinstance(block, ThinkingBlock):
            answer.thoughts.append(block.thinking)
        elif isinstance(block, ToolUseBlock):
            answer.add_call(block.id, block.name, block.input)
        else:
            raise _misplaced(block, turn, number)
    return answer.message()


def _other_messages(turn: Turn, number: int) -> list[Message]:
    """A message for each tool result, and then one with the text."""
    messages, texts = [], []
    for block in turn.content:
        if isinstance(block, TextBlock):
            texts.append(block.text)
        elif isinstance(block, ToolResultBlock):
            content = ("Error: " if block.is_error else "") + "\n".join(texts_of(block.content))
            messages.append(Message(role="tool", tool_call_id=block.tool_use_id, content=content))
        else:
            raise _misplaced(block, turn, number)
    if texts or not messages:
        messages.append(Message(role=turn.role, content="\n".join(texts)))
    return messages


def _misplaced(block: ContentBlock, turn: Turn, number: int) -> ApiError:
    return ApiError(f"messages.{number}: a {block.type} block cannot have the role {turn.role}", "messages")
