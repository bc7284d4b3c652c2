"""Rewrites a conversation into turns that a chat template can express.

Each step changes only what the template lacks, so a conversation that it takes as it is stays as it is.
"""

from dataclasses import dataclass
from typing import Literal

from blake3 import blake3

from lorakeet.api.text.formats.calls import CallFormat
from lorakeet.api.text.formats.json_calls import as_json
from lorakeet.api.text.formats.registry import PLAIN_JSON
from lorakeet.api.text.templates import Json

_SHORT_ID_LENGTH = 9
_OTHER_REASONING_FIELDS = ("reasoning", "thinking")
"""Each template reads earlier thinking from `reasoning_content` or from one of these."""


@dataclass(frozen=True)
class Capabilities:
    """What a chat template can express, and in which form it wants it. The defaults need no rewriting."""

    system: bool = True
    """A system message at the start."""
    later_system: bool = True
    """A system message anywhere else."""
    developer: bool = True
    any_order: bool = True
    """If false, user and assistant turns must alternate, starting with the user's."""
    tools: Literal["variable", "system_field", "none"] = "variable"
    """Where it reads tools: from the variable `tools`, a system message's field `tools`, or nowhere."""
    bare_tools: bool = True
    """Tools that have no description or no parameters."""
    tool_calls: bool = True
    parallel_calls: bool = True
    text_with_calls: bool = True
    tool_results: bool = True
    content_as_parts: bool = False
    """It reads content only as a list of typed parts."""
    null_content_with_calls: bool = False
    """It shows calls only if their message's content is None."""
    arguments_as_string: bool = False
    short_call_ids: bool = False
    """It takes only ids of nine characters, as Mistral's do."""


def rewrite(
    messages: list[Json], tools: list[Json], can: Capabilities, call_format: CallFormat | None = None
) -> tuple[list[Json], list[Json]]:
    """Returns the messages and tools to render, and leaves its arguments unchanged.

    Content is a string and a call's arguments are parsed. Calls that must become text are written in
    `call_format`, because a model imitates its earlier turns.
    """
    call_format = call_format or PLAIN_JSON
    if not can.developer:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if not can.bare_tools:
        tools = [tool | {"function": _with_every_field(tool["function"])} for tool in tools]
    if tools and can.tools != "variable":
        messages, tools = _with_tools(messages, tools, can, call_format), []
    if can.tool_calls and not can.parallel_calls:
        messages = _one_call_per_turn(messages)
    if can.tool_calls and not can.text_with_calls:
        messages = [part for message in messages for part in _text_before_calls(message)]
    messages = _unsupported_roles_as_user(messages, can)
    if not can.tool_calls:
        messages = [_calls_as_text(message, call_format) for message in messages]
    if not can.any_order:
        messages = _alternating(messages)
    return [_in_expected_form(message, can) for message in messages], tools


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _with_every_field(function: Json) -> Json:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: value for key, value in defaults.items() if key not in function}


def _with_tools(
    messages: list[Json], tools: list[Json], can: Capabilities, call_format: CallFormat
) -> list[Json]:
    functions = [tool["function"] for tool in tools]
    in_field = can.tools == "system_field"
    if messages[0]["role"] not in (("system",) if in_field else ("system", "developer", "user")):
        messages = [{"role": "system", "content": ""}, *messages]
    first = messages[0]
    if in_field:
        return [first | {"tools": as_json(functions)}, *messages[1:]]
    lines = [f"You can call these tools, by answering {call_format.example()}:", *map(as_json, functions)]
    return [first | {"content": _paragraphs("\n".join(lines), first["content"])}, *messages[1:]]


def _one_call_per_turn(messages: list[Json]) -> list[Json]:
    """Each of several calls gets a turn of its own, followed by its result."""
    rewritten: list[Json] = []
    for message, *results in _with_their_results(messages):
        calls = message.get("tool_calls", [])
        if len(calls) > 1:
            ids = {call["id"] for call in calls}
            for number, call in enumerate(calls):
                rewritten.append(
                    ({"role": message["role"], "content": ""} if number else message) | {"tool_calls": [call]}
                )
                # A result that names none of the calls is matched by its position.
                own = (at for at, result in enumerate(results) if result.get("tool_call_id") == call["id"])
                unnamed = (at for at, result in enumerate(results) if result.get("tool_call_id") not in ids)
                if (at := next(own, None)) is not None or (at := next(unnamed, None)) is not None:
                    rewritten.append(results.pop(at))
        else:
            rewritten.append(message)
        rewritten += results
    return rewritten


def _with_their_results(messages: list[Json]) -> list[list[Json]]:
    """Groups each message with the tool results that follow it."""
    groups: list[list[Json]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups


def _text_before_calls(message: Json) -> list[Json]:
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    # Templates show thinking where it led to a call.
    calls = {key: value for key, value in message.items() if key in ("tool_calls", "reasoning_content")}
    text = {key: value for key, value in message.items() if key not in calls}
    return [text, {"role": message["role"], "content": ""} | calls]


def _calls_as_text(message: Json, call_format: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    text = call_format.write([(function["name"], function["arguments"]) for function in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _paragraphs(message["content"], text)}


def _unsupported_roles_as_user(messages: list[Json], can: Capabilities) -> list[Json]:
    """System messages and tool results that the template lacks become, or join, a user turn."""
    groups: list[list[Json]] = []
    called: dict[str, str] = {}
    previous_converted = False
    for message in messages:
        called |= {
            call["id"]: call["function"]["name"] for call in message.get("tool_calls", []) if call["id"]
        }
        role, original = message["role"], message
        is_instruction = role in ("system", "developer")
        if is_instruction and can.system and not can.later_system and _only_instructions(groups):
            groups[0].append(message)
            continue
        if is_instruction and not (can.later_system if groups else can.system):
            message = message | {"role": "user"}
        elif role == "tool" and not can.tool_results:
            name = called.get(message.get("tool_call_id", "")) or message.get("name") or "the tool"
            message = {"role": "user", "content": f"Result of {name}:\n{message['content']}"}
        converted = message is not original
        if (
            groups
            and groups[-1][0]["role"] == message["role"] == "user"
            and (converted or previous_converted)
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
        previous_converted = converted
    return [_merged(group) for group in groups]


def _only_instructions(groups: list[list[Json]]) -> bool:
    return len(groups) == 1 and groups[0][0]["role"] in ("system", "developer")


def _alternating(messages: list[Json]) -> list[Json]:
    groups: list[list[Json]] = []
    for message in messages:
        role = message["role"]
        if role == "assistant" and (not groups or _only_instructions(groups)):
            groups.append([{"role": "user", "content": ""}])
        last = groups[-1][-1] if groups else {}
        if role == last.get("role") != "tool" and "tool_calls" not in last and "tool_calls" not in message:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [_merged(group) for group in groups]


def _merged(group: list[Json]) -> Json:
    if len(group) == 1:
        return group[0]
    merged = {key: value for message in reversed(group) for key, value in message.items()}
    for key in merged.keys() & {"content", "reasoning_content"}:
        merged[key] = _paragraphs(*(message.get(key, "") for message in group))
    return merged


def _in_expected_form(message: Json, can: Capabilities) -> Json:
    if reasoning := message.get("reasoning_content"):
        message = message | dict.fromkeys(_OTHER_REASONING_FIELDS, reasoning)
    if "tool_calls" in message:
        message = message | {
            "tool_calls": [_call_in_expected_form(call, can) for call in message["tool_calls"]]
        }
        if can.null_content_with_calls and not message["content"].strip():
            return message | {"content": None}
    if can.short_call_ids and message["role"] == "tool":
        message = message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
    if can.content_as_parts:
        message = message | {"content": [{"type": "text", "text": message["content"]}]}
    return message


def _call_in_expected_form(call: Json, can: Capabilities) -> Json:
    if can.arguments_as_string:
        call = call | {"function": call["function"] | {"arguments": as_json(call["function"]["arguments"])}}
    return call | {"id": _short_id(call["id"])} if can.short_call_ids else call


def _short_id(id: str) -> str:
    return id if len(id) == _SHORT_ID_LENGTH else blake3(id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
