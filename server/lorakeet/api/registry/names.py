"""The table from served names to revisions, and the choice between stable and canary."""

import random
from collections.abc import Collection

from lorakeet.api.registry.errors import UnknownAdapterError
from lorakeet.api.registry.refcounts import RefCounts, Track
from lorakeet.common.catalog import Entry, Version


class NameTable:
    def __init__(self, refcounts: RefCounts) -> None:
        self.entries: dict[str, Entry] = {}
        self._refcounts = refcounts
        self._by_revision: dict[str, set[str]] = {}
        self._canary_schedules: dict[str, list[bool]] = {}

    def of(self, revision: str) -> Collection[str]:
        return self._by_revision.get(revision, ())

    def choose(self, name: str) -> tuple[Version, Track]:
        """Picks the version for one request.

        Each 100 requests have exactly the canary's share. The order is shuffled, so that it cannot correlate
        with a caller's periodic pattern.
        """
        entry = self.get(name)
        if entry.canary:
            if not self._canary_schedules.get(name):
                shares = [entry.canary_percent, 100 - entry.canary_percent]
                self._canary_schedules[name] = random.sample([True, False], 100, counts=shares)
            if self._canary_schedules[name].pop():
                return entry.canary, "canary"
        return entry.stable, "stable"

    def get(self, name: str) -> Entry:
        if name not in self.entries:
            raise UnknownAdapterError(f"there is no adapter named {name[:256]!r}. GET /v1/models lists them")
        return self.entries[name]

    def update(self, entries: Collection[Entry], removed: Collection[str] = ()) -> None:
        """Applies all changes atomically, so that a revision that moves to another name is not freed in
        between.
        """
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
