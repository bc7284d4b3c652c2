"""Parses JSON bodies without pausing other callers' streams.

A parser holds the GIL for as long as it builds objects, about 0.1 s for each million. So a large body is
parsed on a thread, its values are counted first, and long lists of token ids are parsed in slices.
"""

import codecs
import re
from typing import Annotated, Any

import msgspec
import numpy as np
import pydantic_core

from lorakeet.api import limits
from lorakeet.api.bodies import CheckedTokenIds
from lorakeet.api.errors import ApiError

SMALL_BYTES = 32 * 1024
"""A body up to this size takes a few milliseconds at most, whatever it holds."""
_FEW_OBJECTS = 256

_SLICE_BYTES = 128 * 1024
_TOKEN_ID_FIELDS = ("prompt", "tokens")
_BETWEEN_LISTS = re.compile(rb"\]\s*,\s*\[")
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_ids = msgspec.json.Decoder(list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]).decode


def is_quick(body: bytes) -> bool:
    """Whether the event loop can afford to parse and validate it. Each message takes some 10 microseconds."""
    return len(body) <= SMALL_BYTES and body.count(b"{") <= _FEW_OBJECTS


def parse(body: bytes) -> Any:
    """Unlike the json module, this refuses NaN, lone surrogates and nesting past 200 levels."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        if len(body) <= SMALL_BYTES:
            return _from_json(body)
        separators, non_numbers, digits = _count(body)
        if separators <= limits.JSON_VALUES and digits <= limits.JSON_DIGITS:
            return _from_json(body)
        if non_numbers > limits.JSON_VALUES:
            raise _too_many_values()
        return _parse_with_token_ids(body)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None


def _from_json(data: bytes) -> Any:
    return pydantic_core.from_json(data, allow_inf_nan=False)


def _too_many_values() -> ApiError:
    return ApiError(
        f"apart from lists of token ids, the body has more than {limits.JSON_VALUES:,} JSON keys and values, "
        f"or numbers with more than {limits.JSON_DIGITS:,} digits in all"
    )


def _count(body: bytes) -> tuple[int, int, int]:
    """Counts outside strings: keys and values (about); strings, lists and objects; and digits."""
    counts = np.zeros(256, np.int64)
    in_string = escaped = False
    for start in range(0, len(body), _SLICE_BYTES):
        text = body[start + escaped : start + _SLICE_BYTES].replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = text.endswith(b"\\")
        characters = np.frombuffer(text, np.uint8)
        outside = np.logical_xor.accumulate(characters == ord('"')) == in_string
        counts += np.bincount(characters[outside], minlength=256)
        in_string ^= text.count(b'"') % 2 == 1
    separators, non_numbers, digits = (
        int(counts[list(each)].sum()) for each in (b",:[{", b'"[{', b"0123456789")
    )
    return separators, non_numbers, digits


def _parse_with_token_ids(body: bytes) -> dict[str, Any]:
    try:
        fields = _decode_fields(body)
        ids = {
            name: _token_ids(bytes(fields.pop(name)), may_nest=name == "prompt")
            for name in _TOKEN_ID_FIELDS
            if name in fields
        }
    except msgspec.ValidationError:
        raise _too_many_values() from None
    rest = msgspec.json.encode(fields)
    separators, _, digits = _count(rest)
    if separators > limits.JSON_VALUES or digits > limits.JSON_DIGITS:
        raise _too_many_values()
    return {**_from_json(rest), **ids}


def _token_ids(text: bytes, may_nest: bool) -> CheckedTokenIds:
    """`text` is valid JSON. Raises unless it is a list of token ids, or a list of such lists."""
    if text.translate(None, b"0123456789[], \t\r\n") or not text.startswith(b"["):
        raise _too_many_values()
    inner = text[1:-1].strip()
    if not (may_nest and inner.startswith(b"[") and inner.endswith(b"]")):
        return CheckedTokenIds(_flat_ids(inner))
    if inner.count(b"[") > limits.PROMPTS:
        raise ApiError(f"prompt: must be a list of up to {limits.PROMPTS} prompts", "prompt")
    return CheckedTokenIds([_flat_ids(each) for each in _BETWEEN_LISTS.split(inner[1:-1])])


def _flat_ids(text: bytes) -> list[int]:
    if b"[" in text or b"]" in text:
        raise _too_many_values()
    ids: list[int] = []
    start = 0
    while start < len(text):
        end = text.find(b",", start + _SLICE_BYTES)
        end = len(text) if end < 0 else end
        ids += _decode_ids(b"[%b]" % text[start:end])
        start = end + 1
    return ids
