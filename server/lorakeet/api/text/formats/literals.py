"""Streams a value as JSON, from JSON's syntax, Python's or Gemma's. Models mix them."""

import json
import math
import re

from lorakeet.api import limits
from lorakeet.api.text.formats.scanner import SPACE, MalformedError, Reading, Scanner, Sink

GEMMA_QUOTE = '<|"|>'

_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_WORD = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"[^:=,{}\[\]()]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPED = {"\n": "", "'": "'", "a": "\a", "v": "\v", "0": "\0"}
_JSON_ESCAPES = '"\\/bfnrt'
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """As it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(scanner: Scanner, sink: Sink, depth: int = 0) -> Reading[None]:
    """Raises MalformedError."""
    yield from scanner.take(SPACE)
    opening = yield from scanner.accept(*_QUOTES, *_CLOSING)
    if opening in _QUOTES:
        yield from _read_string(scanner, sink, opening)
    elif opening:
        yield from read_members(scanner, sink, _CLOSING[opening], keyed=opening == "{", depth=depth + 1)
    else:
        sink(_constant((yield from scanner.take(_WORD))))


def read_members(scanner: Scanner, sink: Sink, closing: str, *, keyed: bool, depth: int = 1) -> Reading[None]:
    """The rest of an object or a list, after its opening bracket. A key ends in a colon or an equals sign."""
    if depth > limits.SCHEMA_DEPTH:
        raise MalformedError
    sink("{" if keyed else "[")
    separator = ""
    while True:
        yield from scanner.take(SPACE)
        if (yield from scanner.accept(closing)):
            break
        sink(separator)
        separator = ", "
        if keyed:
            yield from _read_key(scanner, sink)
        yield from read_value(scanner, sink, depth)
        if (yield from scanner.expect(",", closing)) == closing:
            break
    sink("}" if keyed else "]")


def _read_key(scanner: Scanner, sink: Sink) -> Reading[None]:
    if quote := (yield from scanner.accept(*_QUOTES)):
        yield from _read_string(scanner, sink, quote)
    elif key := (yield from scanner.take(_KEY)).strip():
        sink(f'"{escaped(key)}"')
    else:
        raise MalformedError
    yield from scanner.expect(":", "=")
    sink(": ")


def _constant(word: str) -> str:
    if word in _CONSTANTS.values() or _JSON_NUMBER.fullmatch(word):
        return word
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    for number in (int, float):
        try:
            if math.isfinite(value := number(word)):
                return str(value)
        except ValueError:
            continue
    raise MalformedError


def _read_string(scanner: Scanner, sink: Sink, quote: str) -> Reading[None]:
    sink('"')
    ends = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while (end := (yield from scanner.until(ends, lambda text: sink(escaped(text))))) == "\\":
        sink((yield from _read_escape(scanner)))
    if not end:
        raise MalformedError
    sink('"')


def _read_escape(scanner: Scanner) -> Reading[str]:
    letter = yield from scanner.accept(*_JSON_ESCAPES, *_ESCAPED, *_HEX_DIGITS)
    if letter in _HEX_DIGITS:
        digits = ""
        while len(digits) < _HEX_DIGITS[letter]:
            if not (digit := (yield from scanner.accept(*"0123456789abcdefABCDEF"))):
                raise MalformedError
            digits += digit
        if (code := int(digits, 16)) > 0x10FFFF:
            raise MalformedError
        return json.dumps(chr(code))[1:-1]
    if letter in _ESCAPED:
        return escaped(_ESCAPED[letter])
    # Python keeps a backslash that starts no escape, as in the regex "\d".
    return "\\" + (letter or "\\")
