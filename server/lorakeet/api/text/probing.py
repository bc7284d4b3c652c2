"""Learns what a chat template supports by rendering short conversations. Inputs and results pickle."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from jinja2 import TemplateSyntaxError

from lorakeet.api.text.formats import registry
from lorakeet.api.text.markers import mark
from lorakeet.api.text.rewriting import Capabilities, rewrite
from lorakeet.api.text.templates import Json, render_template

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": _PARAMETERS}}
]
_BARE_TOOLS = [{"type": "function", "function": {"name": "time"}}]
_UNKNOWN_ROLE = "stranger"

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    capabilities: Capabilities
    call_format: str | None = None
    """The key in `registry.CALL_FORMATS` of the format that it writes or asks for, if any."""
    reasoning_format: str | None = None
    """Likewise, in `registry.REASONING_FORMATS`."""
    efforts: tuple[str, ...] = EFFORTS
    """The values of `reasoning_effort` that it does not refuse."""
    syntax_error: str | None = None


def probe(source: str, special_tokens: dict[str, str]) -> ChatTemplate:
    if syntax_error := _syntax_error(source):
        return ChatTemplate(source, Capabilities(), syntax_error=syntax_error)
    prober, reasoning_format = _Prober(source, special_tokens), registry.detect_reasoning(source)
    # A template that fails even this may need a variable from the request. Rendering checks each one anyway.
    if not prober.learn_content_form():
        return ChatTemplate(source, Capabilities(developer=False), reasoning_format=reasoning_format)
    prober.learn_roles()
    prober.learn_tools()
    prober.learn_calls()
    return ChatTemplate(source, prober.can, prober.call_format(), reasoning_format, prober.efforts())


def effort_variables(effort: str) -> Json:
    """Most templates have only a switch, which Granite's and DeepSeek's call `thinking`."""
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _syntax_error(source: str) -> str | None:
    if not source.strip():
        return "the chat template is empty"
    try:
        render_template(source, [_turn("user")], [], {})
    except MemoryError:
        raise
    except Exception as error:  # any other error is about this conversation
        if isinstance(error, TemplateSyntaxError):
            return f"the chat template has an error in line {error.lineno}: {error.message}"
    return None


def _turn(role: str) -> Json:
    return {"role": role, "content": "Text"}


def _tool_round(calls: int = 1, text: str = "", result_role: str = "tool") -> list[Json]:
    ids = [f"call_of_any_length_{number}" for number in range(calls)]
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [_turn(result_role) | {"tool_call_id": id} for id in ids]
    return [_turn("user"), {"role": "assistant", "content": text, "tool_calls": made}, *results]


class _Prober:
    """Starts from a template that supports everything, and narrows `can` one question at a time."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.can = Capabilities()
        self._source = source
        self._variables = special_tokens | {"add_generation_prompt": True}
        self._tools: list[Json] = []
        """Passed with every probe, if the template cannot do without."""

    def learn_content_form(self) -> bool:
        """Returns false if no form of a single user message gets through."""
        for tools in ([], _TOOLS):
            self._tools = tools
            if self._adopt([_turn("user")], [{}, {"content_as_parts": True}]):
                return True
        return False

    def learn_roles(self) -> None:
        user, assistant, system = _turn("user"), _turn("assistant"), _turn("system")
        has_system = self._has_role("system", before=[], after=[user])
        has_later_system = self._has_role("system", before=[system, user, assistant], after=[user])
        # A template that prints any role it is given says nothing of whether the model knows this one.
        developer, unknown = (
            (self._prompt([_turn(r), user]) or "").lower() for r in ("developer", _UNKNOWN_ROLE)
        )
        self.can = replace(
            self.can,
            system=has_system,
            later_system=has_system and has_later_system,
            developer=developer not in ("", unknown.replace(_UNKNOWN_ROLE, "developer")),
        )

    def learn_tools(self) -> None:
        if not self._adopt([_turn("user")], [{}, {"tools": "system_field"}], tools=_TOOLS):
            self.can = replace(self.can, tools="none")
        self._adopt([_turn("user")], [{}, {"bare_tools": False}], tools=_BARE_TOOLS)
        self._tools = _TOOLS if self.can.tools == "variable" else []

    def learn_calls(self) -> None:
        flags = ("short_call_ids", "null_content_with_calls", "arguments_as_string")
        forms = [
            dict(zip(flags, values, strict=True)) for values in product((False, True), repeat=len(flags))
        ]
        # Best is a template that shows calls and results itself. Otherwise it may know one of the two.
        for support in ({}, {"tool_results": False}, {"tool_calls": False}):
            if self._adopt(_tool_round(), [support | form for form in forms]):
                break
        else:
            self.can = replace(self.can, tool_calls=False, tool_results=False)
        if self._prompt(_tool_round()) == self._prompt(_tool_round(result_role="assistant")):
            self.can = replace(self.can, tool_results=False)
        self.can = replace(
            self.can,
            parallel_calls=bool(self._prompt(_tool_round(calls=2))),
            text_with_calls=self._shows_text_with_calls(),
        )

    def call_format(self) -> str | None:
        messages = _tool_round() if self.can.tool_calls else [_turn("user")]
        return registry.detect_calls(self._source, self._prompt(messages) or "")

    def efforts(self) -> tuple[str, ...]:
        if "reasoning_effort" not in self._source:
            return EFFORTS
        taken = (each for each in EFFORTS if self._prompt([_turn("user")], variables=effort_variables(each)))
        return tuple(taken) or EFFORTS

    def _shows_text_with_calls(self) -> bool:
        """Gemma 4's template puts the text after the calls' results, and then ends the model's turn."""
        prompt = self._prompt(_tool_round(text="Preamble")) or ""
        return 0 <= prompt.find("Preamble") < prompt.rfind("Text")

    def _has_role(self, role: str, before: list[Json], after: list[Json]) -> bool:
        """Many templates treat every role but the user's as the assistant's, which is no support.

        One that marks no role at all loses nothing.
        """
        prompt, as_assistant, as_user = (
            self._prompt([*before, _turn(each), *after]) for each in (role, "assistant", "user")
        )
        return bool(prompt) and (prompt != as_assistant or prompt == as_user)

    def _adopt(
        self, messages: list[Json], options: Iterable[dict[str, Any]], tools: list[Json] | None = None
    ) -> bool:
        """Keeps the first of these changes to `can` with which the template shows the whole conversation."""
        for changes in options:
            if self._prompt(messages, can := replace(self.can, **changes), tools):
                self.can = can
                return True
        return False

    def _prompt(
        self,
        messages: list[Json],
        can: Capabilities | None = None,
        tools: list[Json] | None = None,
        variables: Json | None = None,
    ) -> str | None:
        """None if the template fails, drops a part, or prints a Python object where text or JSON belongs."""
        marked = mark(messages, tools or [])
        rewritten, marked_tools = rewrite(marked.messages, marked.tools, can or self.can)
        variables = self._variables | (variables or {})
        try:
            prompt = render_template(self._source, rewritten, marked_tools or self._tools, variables)
        except MemoryError:
            raise
        except Exception:  # a template is a program, and may raise anything
            return None
        return None if marked.missing_from(prompt) or "{'city': 'Oslo'" in prompt else prompt
