"""A request's routing affinity: its model name, and hashes of its prompt's prefixes."""

import re
from dataclasses import dataclass

import msgspec

# Prefixes are compared at these lengths in bytes: finely at first, then by quarters, to about 1 MiB.
_LENGTHS = [256 * step for step in range(1, 17)] + [int(4096 * 1.25**step) for step in range(1, 26)]
_ABSENT = msgspec.Raw()

MAX_PARSED_BYTES = 2 << 20
"""Parsing blocks the event loop for up to 3 ms a MiB, so a larger body is only searched at its two ends."""
_SEARCHED_BYTES = 64 << 10
_MODEL = re.compile(rb'"model"\s{0,8}:\s{0,8}"([ -!#-~]{1,256})"')


@dataclass(frozen=True)
class Affinity:
    model: str = ""
    prefixes: tuple[int, ...] = ()
    """Hashes of ever longer prefixes of the prompt."""


class _Body(msgspec.Struct):
    """The prompt is compared as raw JSON, with no tokenizer: a client serializes equal prefixes equally."""

    model: str = ""
    prompt: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    instructions: msgspec.Raw = _ABSENT
    system: msgspec.Raw = _ABSENT
    cache_salt: str | None = None


_decode = msgspec.json.Decoder(_Body).decode


def affinity(body: bytes, tenant: str = "") -> Affinity:
    """An unparsable body has no affinity. It is still forwarded, and the pod reports the error.

    Tenants share no prefix cache, so one's prompts must not steer another's.
    """
    if len(body) > MAX_PARSED_BYTES:
        # Clients write `model` before or after the prompt. A wrong match costs only a worse choice of pod.
        match = _MODEL.search(body, 0, _SEARCHED_BYTES) or _MODEL.search(body, len(body) - _SEARCHED_BYTES)
        return _affinity(match[1].decode(), (tenant, None), memoryview(body)) if match else Affinity()
    try:
        request = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Affinity()
    text = b"".join(
        [request.system or request.instructions, request.messages or request.input or request.prompt]
    )
    return _affinity(request.model, (tenant, request.cache_salt), memoryview(text))


def _affinity(model: str, scope: tuple[str, str | None], text: memoryview) -> Affinity:
    prefixes, chained, start = [], hash((model, scope)), 0
    for end in _LENGTHS:
        if end > len(text):
            break
        chained = hash((chained, bytes(text[start:end])))
        prefixes.append(chained)
        start = end
    return Affinity(model[:256], tuple(prefixes))
