"""What a request would like to find in a pod: its adapter, and the start of its prompt."""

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
    """The prompt stays JSON text: a client writes the same prefix the same way, and needs no tokenizer."""

    model: str = ""
    prompt: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    cache_salt: str | None = None


_decode = msgspec.json.Decoder(_Body).decode


def affinity(body: bytes) -> Affinity:
    """A body that cannot be read has none. The pod will say what is wrong with it."""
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
