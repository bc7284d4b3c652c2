"""Translates EBNF, in the dialect of llama.cpp and XGrammar (GBNF), into llguidance's Lark.

A rule without recursion becomes a terminal, which llguidance runs as one regex. That is fast, and exact when
`root` is such a rule. llguidance's own converter misreads \\u escapes, and never makes `root` one terminal.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from lorakeet.api.text.formats.lark import NOTHING, literal

_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<string>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | (?P<operator>[|()*+?.]|\{[\d\s,]*+\})""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "a": "\a", "b": "\b"}
_ANY_CHARACTER = "/(?s:.)/"
_CLASSES = (r"\d", r"\s", r"\w")

_Rules = dict[str, list[re.Match[str]]]


def to_lark(grammar: str) -> str:
    """Raises ValueError."""
    rules = _rules(grammar)
    if "root" not in rules:
        raise ValueError("it has no rule named root")
    regular = set(_regular(rules))
    # Lark's names must be in one case, which EBNF's need not. They stay readable for llguidance's errors.
    names = {}
    for number, name in enumerate(rules):
        plain = f"r{number}_{re.sub('[^0-9a-zA-Z]', '_', name)}"
        names[name] = plain.upper() if name in regular else plain.lower()
    lines = [f"{names[name]}: {' '.join(_expression(tokens, names))}" for name, tokens in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(grammar: str) -> _Rules:
    rules: _Rules = {}
    current, at = None, 0
    while at < len(grammar):
        token = _TOKEN.match(grammar, at)
        if not token or not (token["space"] or token["rule"] or current is not None):
            raise ValueError(f"line {_line(grammar, at)} cannot be read from {grammar[at : at + 20]!r}")
        if token["rule"] in rules:
            raise ValueError(f"line {_line(grammar, at)} defines {token['rule']} again")
        if token["rule"]:
            current = rules[token["rule"]] = []
        elif current is not None and not token["space"]:
            current.append(token)
        at = token.end()
    return rules


def _line(grammar: str, at: int) -> int:
    return grammar.count("\n", 0, at) + 1


def _regular(rules: _Rules) -> Iterator[str]:
    """The rules that lead to no recursion."""
    uses = {name: {token["name"] for token in tokens if token["name"]} for name, tokens in rules.items()}
    users = defaultdict(list)
    for name, used in uses.items():
        if missing := used - rules.keys():
            raise ValueError(f"{name} uses {min(missing)}, which is not defined")
        for each in used:
            users[each].append(name)
    ready = [name for name, used in uses.items() if not used]
    while ready:
        yield (name := ready.pop())
        for user in users[name]:
            uses[user].remove(name)
            if not uses[user]:
                ready.append(user)


def _expression(tokens: list[re.Match[str]], names: dict[str, str]) -> Iterator[str]:
    is_empty = True
    for token in tokens:
        operator = token["operator"]
        if is_empty and operator in ("|", ")"):
            yield NOTHING
        is_empty = operator in ("|", "(")
        if token["name"]:
            yield names[token["name"]]
        elif token["string"] is not None:
            yield literal("".join(map(_unescaped, _CHARACTER.findall(token["string"]))))
        elif token["set"] is not None:
            yield _character_set(token["set"])
        else:
            yield _ANY_CHARACTER if operator == "." else "".join(operator.split())
    if is_empty:
        yield NOTHING


def _unescaped(character: str) -> str:
    if len(character) <= 2:
        return _ESCAPED.get(character[1:], character[-1])
    if (code := int(character[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"{character} is not a character")
    return chr(code)


def _character_set(text: str) -> str:
    """Each member is written by its number, since a regex gives meaning to more of them."""
    members = _CHARACTER.findall(text.removeprefix("^"))
    written = [
        member
        if member in _CLASSES or (member == "-" and 0 < at < len(members) - 1)
        else rf"\x{{{ord(_unescaped(member)):x}}}"
        for at, member in enumerate(members)
    ]
    return f"/[{'^' * text.startswith('^')}{''.join(written)}]/" if text != "^" else _ANY_CHARACTER
