"""Renders a conversation as the prompt that its model expects, with nothing left out."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from lorakeet.api.bodies import CalledFunction, Conversation, Message
from lorakeet.api.errors import ApiError
from lorakeet.api.text.formats.calls import CallFormat
from lorakeet.api.text.markers import mark
from lorakeet.api.text.probing import EFFORTS, ChatTemplate, effort_variables
from lorakeet.api.text.rewriting import Capabilities, rewrite
from lorakeet.api.text.templates import Json, render_template

# transformers would take these as its own arguments, not as variables for the template.
RESERVED_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    "conversations",
    "messages",
}
# Probes cannot cover every conversation. Mistral Nemo's template, for one, drops the system message
# whenever the last turn is not the user's. Each of these relies on the template for one thing less.
_FALLBACKS: list[dict[str, Any]] = [
    {"any_order": False},
    {"text_with_calls": False},
    {"developer": False, "system": False, "later_system": False},
    {"tools": "none"},
    {"tool_calls": False, "tool_results": False},
]


def render(
    conversation: Conversation,
    template: ChatTemplate | None,
    variables: Json,
    call_format: CallFormat | None = None,
) -> str:
    """Raises ApiError if no rewriting gets the whole conversation through. Every argument can be pickled."""
    if not template:
        raise ApiError(
            "the model has no chat template: use /v1/completions, or serve it with --chat-template"
        )
    if template.syntax_error:
        raise ApiError(f"{template.syntax_error}. Use /v1/completions, or serve it with --chat-template")
    variables = variables | _options(conversation)
    messages = [_message(message, number) for number, message in enumerate(conversation.messages)]
    tools = [
        tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in conversation.tools
    ]
    marked = mark(messages, tools)
    problems: list[str] = []
    tried = []
    for can in _candidates(template.capabilities):
        rewritten = rewrite(marked.messages, marked.tools, can, call_format)
        if rewritten in tried:
            continue
        tried.append(rewritten)
        try:
            missing = marked.missing_from(render_template(template.source, *rewritten, variables))
            if not missing:
                return render_template(
                    template.source, *rewrite(messages, tools, can, call_format), variables
                )
            problems.append(f"would leave {missing[0]} out of the prompt")
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            problems.append(f"refuses them: {error}")
    raise ApiError(f"messages: the model's chat template {problems[0]}", "messages")


def _candidates(probed: Capabilities) -> Iterator[Capabilities]:
    """The probed capabilities, and then those with as few fallbacks as possible."""
    yield probed
    for count in range(1, len(_FALLBACKS) + 1):
        for fallbacks in combinations(_FALLBACKS, count):
            yield replace(probed, **{key: value for each in fallbacks for key, value in each.items()})


def requested_variables(conversation: Conversation, efforts: Sequence[str]) -> Json:
    """`efforts` are those that the model has. It gets the nearest, or of two the higher."""
    if reserved := conversation.chat_template_kwargs.keys() & RESERVED_VARIABLES:
        raise ApiError(f"chat_template_kwargs: {min(reserved)} cannot be set", "chat_template_kwargs")
    if not (effort := conversation.reasoning_effort):
        return conversation.chat_template_kwargs
    wanted = EFFORTS.index(effort)
    nearest = min(
        reversed(efforts), key=lambda each: (each == "none" != effort, abs(EFFORTS.index(each) - wanted))
    )
    return effort_variables(effort) | {"reasoning_effort": nearest} | conversation.chat_template_kwargs


def prefill(conversation: Conversation) -> str:
    """The text that the model is to continue, if any."""
    return _content(conversation.messages[-1]) if conversation.continue_final_message else ""


def _options(conversation: Conversation) -> Json:
    continues = conversation.continue_final_message
    if continues and conversation.add_generation_prompt:
        message = "add_generation_prompt and continue_final_message cannot both be true"
        raise ApiError(message, "add_generation_prompt")
    return {
        "documents": conversation.documents,
        "add_generation_prompt": not continues and conversation.add_generation_prompt is not False,
        "continue_final_message": continues,
    }


def _content(message: Message) -> str:
    content = message.content
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _message(message: Message, number: int) -> Json:
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"}) | {"content": _content(message)}
    if message.tool_calls:
        if message.role != "assistant":
            raise ApiError(f"messages.{number}: only an assistant message can have tool_calls", "messages")
        fields["tool_calls"] = [
            {"id": call.id, "type": call.type, "function": _function(call.function)}
            for call in message.tool_calls
        ]
    return fields


def _function(function: CalledFunction) -> Json:
    """OpenAI's API sends arguments as a JSON string, and most templates expect an object."""
    arguments = function.arguments
    try:
        # Not json.loads, which lets an escaped lone surrogate through to the tokenizer.
        parsed = from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ApiError(f"messages: a call's arguments are not JSON: {error}", "messages") from None
    return {"name": function.name, "arguments": parsed}
