"""Tells from a listing alone whether an adapter's source has changed, and when a change is safe to take.

A bucket or a folder is written a file at a time, so a listing may show new weights beside an old config, or
the reverse. A change is therefore taken only once its fingerprint has stayed the same for a while.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lorakeet.storage.listing import ADAPTER_WEIGHTS, File, stamp

SETTLE_SECONDS = 10.0
"""After new weights, only small files can still be on their way."""
SETTLE_SECONDS_WITH_OLD_WEIGHTS = 900.0
"""A bucket shows nothing of an upload until it ends, so large weights may still be on their way."""


@dataclass(frozen=True)
class Probe:
    changed: bool
    """The listing differs from the one that the pin was fetched from. The bytes may still be the same."""
    fingerprint: str
    settle_seconds: float
    """How long the fingerprint must stay the same before the change is fetched."""


def fingerprint(files: Sequence[File]) -> str:
    """`WEIGHTS.ALL`: a hash of the weights' name, size and tag, and one of every file's."""
    return f"{stamp(file for file in files if file.name in ADAPTER_WEIGHTS)[:10]}.{stamp(files)}"


def compare(pinned: str, listed: str, *, atomic: bool) -> Probe:
    """Takes two fingerprints. An `atomic` source changes all its files at once."""
    same_weights = pinned.partition(".")[0] == listed.partition(".")[0]
    settle_seconds = SETTLE_SECONDS_WITH_OLD_WEIGHTS if same_weights else SETTLE_SECONDS
    return Probe(pinned != listed, listed, 0.0 if atomic or pinned == listed else settle_seconds)
