"""Notices a watch that has stalled in silence, as one does when a proxy drops its connection with no reset.

A quiet watch looks the same as a dead one. The periodic lists tell them apart: they show changes that the
watch should have delivered.
"""

from collections import defaultdict
from collections.abc import Iterable

from lorakeet_operator.kinds import Kind

GRACE_SECONDS = 30
"""A watch has this long to deliver a change that a list has shown."""

_Watch = tuple[Kind, str | None]


class WatchMonitor:
    def __init__(self) -> None:
        self._delivered: dict[_Watch, int] = defaultdict(int)
        self._due: dict[_Watch, tuple[float, int]] = {}
        """By this time, the watch must have delivered what was written up to this resourceVersion."""
        self._missed: dict[_Watch, int] = {}

    def delivered(self, kind: Kind, scope: str | None, version: int) -> None:
        self._delivered[kind, scope] = max(self._delivered[kind, scope], version)

    def listed(self, kind: Kind, scope: str | None, versions: Iterable[int], now: float) -> None:
        """`versions` are the resourceVersions of the listed objects."""
        deadline, due = self._due.get((kind, scope), (now, 0))
        if now >= deadline:
            versions = list(versions)
            self._missed[kind, scope] = max((version for version in versions if version <= due), default=0)
            self._due[kind, scope] = now + GRACE_SECONDS, max(versions, default=0)

    def stalled(self, scope: str | None) -> list[Kind]:
        return [
            kind
            for (kind, its_scope), version in self._missed.items()
            if its_scope == scope and version > self._delivered[kind, scope]
        ]
