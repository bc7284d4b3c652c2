"""Finds out what a chat template drops.

Searching a prompt for the messages themselves cannot tell: templates trim and escape them, and a short one
occurs by chance. So each part gets a numbered marker that survives both, and the markers are looked for.
"""

import re
from dataclasses import dataclass

from lorakeet.api.text.templates import Json

_MARKER = re.compile(r"[zZ][qQ](\d{1,9})[qQ][zZ]")


@dataclass(frozen=True)
class MarkedConversation:
    messages: list[Json]
    tools: list[Json]
    parts: list[str]
    """For each marker's number, the part of the request that carries it."""

    def missing_from(self, prompt: str) -> list[str]:
        found = set(map(int, _MARKER.findall(prompt)))
        return [part for number, part in enumerate(self.parts) if number not in found]


def mark(messages: list[Json], tools: list[Json]) -> MarkedConversation:
    parts: list[str] = []

    def marker(part: str) -> str:
        parts.append(part)
        return f"zq{len(parts) - 1}qz"

    def mark_function(holder: Json, part: str) -> Json:
        function = holder["function"] | {"name": holder["function"]["name"] + marker(part)}
        if (arguments := function.get("arguments")) and isinstance(arguments, dict):
            function["arguments"] = arguments | {"marker": marker(f"{part}.function.arguments")}
        return holder | {"function": function}

    def mark_message(message: Json, part: str) -> Json:
        marked = dict(message)
        if message["content"].strip():
            # At the end, because templates for reasoning models rightly cut what precedes </think>.
            marked["content"] += marker(f"{part}.content")
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [mark_function(c, f"{part}.tool_calls.{n}") for n, c in enumerate(calls)]
        return marked

    return MarkedConversation(
        messages=[mark_message(message, f"messages.{n}") for n, message in enumerate(messages)],
        tools=[mark_function(tool, f"tools.{n}") for n, tool in enumerate(tools)],
        parts=parts,
    )
