"""A request's routing affinity: its model name, and hashes of its prompt's prefixes."""

from dataclasses import dataclass

import msgspec

# Prefixes are compared at these lengths in bytes: finely at first, then by quarters, to about 1 MiB.
_LENGTHS = [256 * step for step in range(1, 17)] + [int(4096 * 1.25**step) for step in range(1, 26)]
_ABSENT = msgspec.Raw()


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
    cache_salt: str | None = None


_decode = msgspec.json.Decoder(_Body).decode


def affinity(body: bytes) -> Affinity:
    """An unparsable body has no affinity. It is still forwarded, and the pod reports the error."""
    try:
        request = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Affinity()
    text = memoryview(request.messages or request.prompt)
    prefixes, chained, start = [], hash((request.model, request.cache_salt)), 0
    for end in _LENGTHS:
        if end > len(text):
            break
        chained = hash((chained, bytes(text[start:end])))
        prefixes.append(chained)
        start = end
    return Affinity(request.model[:256], tuple(prefixes))
