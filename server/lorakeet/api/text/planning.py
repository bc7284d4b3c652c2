"""Decides a chat's prompt, the grammar of its answer, and how to parse that. It runs in a text worker."""

from dataclasses import dataclass

from lorakeet.api import limits
from lorakeet.api.bodies import Conversation, Function, NamedTool, StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.text import grammar, tool_calls
from lorakeet.api.text.output import OutputFormat
from lorakeet.api.text.text_config import TextConfig


@dataclass(frozen=True)
class ChatPlan:
    prompt: str
    grammar: str | None
    output: OutputFormat | None
    """None if the answer is plain text."""


def plan_chat(
    body: Conversation, form: StructuredOutputs | None, text_config: TextConfig, *, always_split: bool
) -> ChatPlan:
    constraint, call_format = _constraint(body, form, text_config)
    names = frozenset(tool.function.name for tool in body.tools)
    output = OutputFormat(call_format, names, limits.TOOLS if body.parallel_tool_calls else 1)
    return ChatPlan(text_config.render(body), constraint, output if call_format else None)


def _constraint(
    body: Conversation, form: StructuredOutputs | None, text_config: TextConfig
) -> tuple[str | None, tool_calls.ToolCallFormat | None]:
    """The answer's grammar, if it needs one, and the format of the calls that it may hold."""
    if forced := _forced_tools(body):
        parallel = body.tool_choice == "required" and body.parallel_tool_calls
        return grammar.for_calls(forced, parallel), tool_calls.FORCED
    format = text_config.call_format
    if not body.tools or body.tool_choice == "none":
        return grammar.for_answer(form) if form else None, None
    if not format:
        raise ApiError(
            "tool_choice: this model's format for calls is not known, so it cannot choose by itself. "
            'Ask for "required" or for one tool, or serve it with --tool-call-parser',
            "tool_choice",
        )
    functions = [tool.function for tool in body.tools]
    if not form and not any(function.strict for function in functions):
        return None, format
    token_id = text_config.tokenizer.token_id
    return grammar.for_choice(functions, format, token_id, form, body.parallel_tool_calls), format


def _forced_tools(body: Conversation) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, NamedTool):
        functions = [function for function in functions if function.name == body.tool_choice.function.name]
    elif body.tool_choice != "required":
        return []
    if not functions:
        raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return functions
