"""Writes the grammar of a structured answer, in llguidance's Lark syntax.

This only builds text. `engine/structured` compiles it, in processes where a crash hurts nobody else.
"""

import re

from lorakeet.api.bodies import StructuredOutputs
from lorakeet.api.errors import ApiError
from lorakeet.api.text import gbnf, schemas
from lorakeet.api.text.formats.lark import NOTHING, Lark, either, literal

# In a Lark regex, a slash and a line break must be escaped.
_REGEX_PART = re.compile(r"\\.|[/\n\r\t]", re.DOTALL)
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_REGEX_ESCAPES |= {f"\\{character}": escape for character, escape in _REGEX_ESCAPES.items()}

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_LARK_RULE = re.compile(r"^[ \t]*[?!]?([\w-]+)(?:\[[^\]\n]{0,256}\])?[ \t]*:", re.MULTILINE)


def for_answer(form: StructuredOutputs) -> str:
    lark = Lark("response_format")
    return lark.finish(answer(lark, form))


def answer(lark: Lark, form: StructuredOutputs) -> str:
    if form.regex is not None:
        escaped = _REGEX_PART.sub(lambda part: _REGEX_ESCAPES.get(part[0], part[0]), form.regex)
        return f"/{escaped}/" if escaped else NOTHING
    if form.choice:
        return either(map(literal, form.choice))
    if form.grammar is not None:
        return lark.rule(f"%lark {{\n{_as_lark(form.grammar)}\n}}")
    schemas.check_limits(form.content or {}, "response_format")
    return lark.json(form.content or {}, form.strict)


def _as_lark(grammar: str) -> str:
    grammar = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        if _GBNF_RULE.search(grammar):
            return gbnf.to_lark(grammar)
        if not (names := _LARK_RULE.findall(grammar)):
            raise ValueError('it has no rule. Write EBNF, as in root ::= "a", or Lark, as in start: "a"')
    except ValueError as error:
        raise ApiError(f"structured_outputs.grammar: {error}", "structured_outputs") from None
    return grammar if "start" in names else f"{grammar}\nstart: {names[0]}"
