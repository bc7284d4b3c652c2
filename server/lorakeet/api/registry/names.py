"""The table from served names to revisions, and the choice between stable and canary."""

import random
from collections.abc import Collection
from hashlib import blake2b
from typing import NamedTuple

from lorakeet.api.registry.errors import unknown_adapter
from lorakeet.api.registry.refcounts import RefCounts, Track
from lorakeet.common.catalog import Entry, Version


class TrackChoice(NamedTuple):
    """What a request says about its track."""

    track: Track | None = None
    user: str | None = None


ANY_TRACK = TrackChoice()


class NameTable:
    def __init__(self, refcounts: RefCounts) -> None:
        self.entries: dict[str, Entry] = {}
        self.updates = 0
        self._refcounts = refcounts
        self._by_revision: dict[str, set[str]] = {}
        self._canary_schedules: dict[str, list[bool]] = {}

    def of(self, revision: str) -> Collection[str]:
        return self._by_revision.get(revision, ())

    def choose(self, name: str, choice: TrackChoice = ANY_TRACK) -> tuple[Version, Track]:
        """Picks the version for one request. With no canary it is the stable one, whatever was asked."""
        entry = self.get(name)
        if entry.canary and self._is_canary(entry, choice):
            return entry.canary, "canary"
        return entry.stable, "stable"

    def _is_canary(self, entry: Entry, choice: TrackChoice) -> bool:
        if choice.track:
            return choice.track == "canary"
        if choice.user:
            # The same on every pod, and a rising share moves users only from stable to canary.
            digest = blake2b(f"{entry.name},{choice.user}".encode(errors="surrogatepass"), digest_size=8)
            return int.from_bytes(digest.digest()) % 100 < entry.canary_percent
        # Each 100 requests have exactly the canary's share. The order is shuffled, so that it cannot
        # correlate with a caller's periodic pattern.
        if not self._canary_schedules.get(entry.name):
            shares = [entry.canary_percent, 100 - entry.canary_percent]
            self._canary_schedules[entry.name] = random.sample([True, False], 100, counts=shares)
        return self._canary_schedules[entry.name].pop()

    def get(self, name: str) -> Entry:
        if name not in self.entries:
            raise unknown_adapter(name)
        return self.entries[name]

    def update(self, entries: Collection[Entry], removed: Collection[str] = ()) -> None:
        """Applies all changes atomically, so that a revision that moves to another name is not freed in
        between.
        """
        self.updates += bool(entries or removed)
        old = [self.entries[name] for name in {*removed, *(e.name for e in entries)} if name in self.entries]
        for entry in old:
            self._canary_schedules.pop(entry.name, None)
            for revision in set(entry.revisions):
                self._by_revision[revision].remove(entry.name)
                if not self._by_revision[revision]:
                    del self._by_revision[revision]
        for name in removed:
            del self.entries[name]
        for entry in entries:
            self.entries[entry.name] = entry
            for revision in set(entry.revisions):
                self._by_revision.setdefault(revision, set()).add(entry.name)
                self._refcounts.add(revision)
        for entry in old:
            for revision in set(entry.revisions):
                self._refcounts.remove(revision)
