"""A conversation as the text that its model expects."""

import inspect
import json
from typing import Any

from jinja2 import TemplateSyntaxError
from pydantic_core import from_json

from lorakeet.api.bodies import CalledFunction, Conversation, Message
from lorakeet.api.errors import ApiError
from lorakeet.api.text.text_config import TextConfig
from lorakeet.api.text.tokenizer import Tokenizer

_TOOLS_PROMPT = 'You can call these tools, by answering {"name": NAME, "arguments": {...}}:\n'


def render(conversation: Conversation, text_config: TextConfig) -> str:
    template = text_config.template(tools=bool(conversation.tools))
    if not template:
        raise ApiError(
            "the model has no chat template: use /v1/completions, or serve it with --chat-template"
        )
    apply = text_config.tokenizer.hf.apply_chat_template
    extras = conversation.chat_template_kwargs
    # As variables these would be harmless, but they would reach transformers as its own arguments.
    if taken := extras.keys() & inspect.signature(apply).parameters.keys():
        raise ApiError(f"chat_template_kwargs: {min(taken)} cannot be set", "chat_template_kwargs")

    messages = [_message(message, template) for message in conversation.messages]
    tools = [
        tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in conversation.tools
    ]
    if tools and "tools" not in template:
        _describe(tools, messages)
    opens_turn = conversation.add_generation_prompt
    try:
        text: str = apply(
            messages,
            tools=tools or None,
            chat_template=template,
            add_generation_prompt=not conversation.continue_final_message
            if opens_turn is None
            else opens_turn,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **text_config.tokenizer.named | extras,
        )
    except Exception as error:  # a template is a program, and raises anything at messages it does not expect
        raise ApiError(f"messages: the model's chat template refuses them: {error}", "messages") from None
    return text


def check_syntax(template: str, tokenizer: Tokenizer) -> None:
    """Raises ValueError for a template that no conversation could get through."""
    if not template.strip():
        raise ValueError("the chat template is empty")
    try:
        tokenizer.hf.apply_chat_template([{"role": "user"}], chat_template=template, tokenize=False)
    except Exception as error:  # any other is about this conversation
        if isinstance(error, TemplateSyntaxError):
            raise ValueError(
                f"the chat template has an error in line {error.lineno}: {error.message}"
            ) from None


def _message(message: Message, template: str) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    if not isinstance(message.content, str):
        fields["content"] = "\n".join(part.text for part in message.content)
    if message.role == "developer" and "developer" not in template:
        fields["role"] = "system"
    calls = [
        {"id": call.id, "type": call.type, "function": _call(call.function)} for call in message.tool_calls
    ]
    if calls and "tool_calls" in template:
        fields["tool_calls"] = calls
    elif calls:
        fields["content"] += ", ".join(json.dumps(call["function"], ensure_ascii=False) for call in calls)
    return fields


def _call(function: CalledFunction) -> dict[str, Any]:
    """OpenAI sends arguments as a string, and templates expect an object."""
    arguments = function.arguments
    try:
        # Not json.loads, which lets an escaped lone surrogate through to the tokenizer.
        parsed = from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ApiError(f"messages: a call's arguments are not JSON: {error}", "messages") from None
    return {"name": function.name, "arguments": parsed}


def _describe(tools: list[dict[str, Any]], messages: list[dict[str, Any]]) -> None:
    """For a template that knows nothing of tools. Not all such templates take a system message."""
    described = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    messages[0]["content"] = f"{_TOOLS_PROMPT}{described}\n\n{messages[0]['content']}"
