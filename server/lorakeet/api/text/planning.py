"""Decides a chat's prompt, the grammar of its answer, and how to parse that."""

from dataclasses import dataclass

from lorakeet.api import limits
from lorakeet.api.bodies import Conversation, Function, NamedTool, StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.text import chat, grammar, schemas
from lorakeet.api.text.formats.calls import CallFormat, ToolSchema
from lorakeet.api.text.formats.lark import Lark, Vocabulary
from lorakeet.api.text.formats.reasoning import Expected, ReasoningFormat, Start
from lorakeet.api.text.formats.registry import REASONING_FORMATS
from lorakeet.api.text.output import OutputFormat
from lorakeet.api.text.text_config import TextConfig

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ChatPlan:
    prompt: str
    grammar: str | None
    output: OutputFormat | None
    """None if the answer is plain text."""


def plan_chat(
    body: Conversation, form: StructuredOutputs | None, text_config: TextConfig, *, always_split: bool
) -> ChatPlan:
    """`always_split` is for the APIs that no released program uses, which all get thinking apart."""
    formats = text_config.formats
    forced = isinstance(body.tool_choice, NamedTool) or body.tool_choice == "required"
    tools = [_tool_schema(function, forced) for function in _callable(body)]
    calls = formats.for_forced_calls if forced else _auto_format(text_config) if tools else None
    form = None if forced else form
    if form and calls and calls.resembles_json:
        message = "response_format: this model's calls have no marker, and cannot be told from an answer"
        raise ApiError(f"{message}. Leave it out, or set tool_choice", "response_format")
    structured = forced or form is not None
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)

    prompt = text_config.render(body)
    # An adapter may have learnt to think, unknown to its template. That thinking holds no calls either.
    reasoning = formats.reasoning or REASONING_FORMATS["think"]
    split = formats.splits(always_split)
    start = reasoning.start(prompt, chat.prefill(body))
    if structured and not _may_think(reasoning, start, split or _asks_to_think(body, text_config)):
        start = Start.ANSWERING

    constraint = None
    if structured or (calls and any(tool.strict for tool in tools)):
        tokenizer = text_config.tokenizer
        vocabulary = Vocabulary(
            tokenizer.size, tokenizer.token_id, tokenizer.control_tokens, text_config.stop_tokens
        )
        lark = Lark("tools" if calls else "response_format", vocabulary)
        answer = grammar.answer(lark, form) if form else None
        run = calls.grammar(lark, tools, several=several, free_text=not structured) if calls else None
        constraint = lark.finish(reasoning.grammar(lark, start, answer, run))

    if not calls and not (split or (structured and start is not Start.ANSWERING)):
        return ChatPlan(prompt, constraint, None)
    expected = Expected(start=start, split=split or structured, calls=calls, calls_after_text=not structured)
    types = {tool.name: calls.parameter_types(tool) for tool in tools} if calls else {}
    return ChatPlan(
        prompt, constraint, OutputFormat(reasoning, expected, types, limits.TOOLS if several else 1)
    )


def _callable(body: Conversation) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if body.tool_choice in ("none", "auto"):
        return functions if body.tool_choice == "auto" else []
    if isinstance(body.tool_choice, NamedTool):
        functions = [function for function in functions if function.name == body.tool_choice.function.name]
    if not functions:
        raise ApiError("tool_choice asks for a tool that is not in tools", "tool_choice")
    return functions


def _tool_schema(function: Function, forced: bool) -> ToolSchema:
    parameters, enforced = function.parameters or _NO_ARGUMENTS, forced or function.strict
    if enforced:
        schemas.check_limits(parameters, "tools")
    return ToolSchema(function.name, parameters, function.strict, enforced)


def _auto_format(text_config: TextConfig) -> CallFormat | None:
    formats = text_config.formats
    if formats.parses_calls and not formats.calls:
        raise ApiError(
            "tool_choice: this model's format for calls is not known, so it cannot choose by itself. "
            'Ask for "required" or for one tool, or serve it with --tool-call-parser',
            "tool_choice",
        )
    return formats.calls if formats.parses_calls else None


def _may_think(reasoning: ReasoningFormat, start: Start, wanted: bool) -> bool:
    """Before a structured answer. A released program's `max_tokens` leaves no room for thinking."""
    return start is Start.THINKING or (start is Start.FREE and (wanted or not reasoning.is_optional))


def _asks_to_think(body: Conversation, text_config: TextConfig) -> bool:
    variables = text_config.variables(body)
    return bool(text_config.formats.reasoning and variables.get("enable_thinking", variables.get("thinking")))
