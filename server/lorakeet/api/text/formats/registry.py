"""Every format, and how each is recognised in a chat template."""

import re

from lorakeet.api.text.formats.calls import CallFormat
from lorakeet.api.text.formats.gemma_calls import GemmaCalls
from lorakeet.api.text.formats.harmony import Harmony, HarmonyCalls
from lorakeet.api.text.formats.json_calls import JsonCalls, MistralCalls
from lorakeet.api.text.formats.pythonic_calls import PythonicCalls
from lorakeet.api.text.formats.reasoning import ReasoningFormat, TaggedReasoning
from lorakeet.api.text.formats.xml_calls import XmlCalls

CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": JsonCalls(
        opening="<tool_call>", closing="</tool_call>", each_marked=True, padding="\n", between="\n"
    ),
    "qwen3_xml": XmlCalls(
        opening="<tool_call>", closing="</tool_call>", each_marked=True, padding="\n", between="\n"
    ),
    "llama3_json": JsonCalls(opening="<|python_tag|>", bare=True, arguments_key="parameters", between="; "),
    "mistral": MistralCalls(listed=True),
    "mistral_args": MistralCalls(each_marked=True, between=""),
    "granite": JsonCalls(opening="<|tool_call|>", listed=True),
    "phi4_mini_json": JsonCalls(opening="functools", listed=True),
    "gemma4": GemmaCalls(opening="<|tool_call>", closing="<tool_call|>", each_marked=True, between=""),
    "pythonic": PythonicCalls(opening="<|python_start|>", closing="<|python_end|>", bare=True, listed=True),
    "olmo3": PythonicCalls(opening="<function_calls>", closing="</function_calls>", between="\n"),
    "harmony": HarmonyCalls(),
}
PLAIN_JSON = JsonCalls(bare=True)
"""For a model whose own format is not known: its forced calls, and its earlier ones in a prompt."""

REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "think": TaggedReasoning("<think>", "</think>"),
    "think_response": TaggedReasoning("<think>", "</think>", answer_tags=("<response>", "</response>")),
    "granite": TaggedReasoning("Here is my thought process:", "Here is my response:"),
    "gemma4": TaggedReasoning("<|channel>", "<channel|>", label="thought"),
    "mistral": TaggedReasoning("[THINK]", "[/THINK]"),
    "harmony": Harmony(),
}

_CALL_IN_PROMPT = {
    "harmony": r"to=functions\.",
    "gemma4": r"<\|tool_call>call:",
    "qwen3_xml": r"<tool_call>\s*<function=",
    # Some templates' instructions have a backslash and an n where a newline was meant.
    "hermes": r"<tool_call>(\s|\\n)*\{\s*[\"']",
    "mistral": r"\[TOOL_CALLS\]\s*\[\s*\{",
    "mistral_args": r"\[TOOL_CALLS\]\w+\[(ARGS|CALL_ID)\]",
    "llama3_json": r'\{"name": "\w+", "parameters": \{',
    "granite": r"<\|tool_call\|>(\s*\[|.{0,20} a JSON list)",
    "phi4_mini_json": r"functools\[",
    "olmo3": r"<function_calls>\s*\w+\(",
    "pythonic": r"\[\w+\(\w+=",
}
_REASONING_IN_SOURCE = {
    "harmony": "<|channel|>",
    "gemma4": "<|channel>",
    "think_response": "<response></response>",
    "think": "think>",
    "mistral": "[THINK]",
    "granite": "Here is my thought process",
}


def detect_calls(source: str, prompt: str) -> str | None:
    """By a call, or an example of one, in a prompt that the template rendered. None if we cannot parse it."""
    found = next((name for name, pattern in _CALL_IN_PROMPT.items() if re.search(pattern, prompt)), None)
    # OLMo 3 Think's template takes calls only as text, in a field of its own.
    return found or ("olmo3" if "'function_calls'" in source and "<function_calls>" in source else None)


def detect_reasoning(source: str) -> str | None:
    """By the template's text, since it may write the markers only for some variables, or only remove them."""
    return next((name for name, marker in _REASONING_IN_SOURCE.items() if marker in source), None)
