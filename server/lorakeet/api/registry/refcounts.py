"""Reference counts of revisions. A revision is freed from every tier when its count reaches zero."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, Self

from lorakeet.engine.messages import AdapterRef
from lorakeet.storage.disk import DiskCache

Track = Literal["stable", "canary"]


class RefCounts:
    """Two kinds of reference: `add` (by a name) allows eviction, and `hold` also keeps the files on disk."""

    def __init__(self, disk: DiskCache, free: Callable[[str], None]) -> None:
        self._disk, self._free = disk, free
        self._counts = Counter[str]()

    def add(self, revision: str) -> None:
        self._counts[revision] += 1

    def remove(self, revision: str) -> None:
        self._counts[revision] -= 1
        if not self._counts[revision]:
            del self._counts[revision]
            self._free(revision)

    def hold(self, revision: str) -> AdapterRef:
        self.add(revision)
        self._disk.hold(revision)
        return AdapterRef(revision, str(self._disk.folder(revision)))

    def release(self, revision: str) -> None:
        self._disk.release(revision)
        self.remove(revision)

    @contextmanager
    def holding(self, revision: str) -> Iterator[AdapterRef]:
        try:
            yield self.hold(revision)
        finally:
            self.release(revision)


class Lease:
    """A request's reference to one revision. It ends on these weights even if the name is reassigned."""

    def __init__(self, refcounts: RefCounts, name: str, track: Track, revision: str) -> None:
        self.name, self.track = name, track
        self.adapter = refcounts.hold(revision)
        self._refcounts: RefCounts | None = refcounts

    def release(self) -> None:
        refcounts, self._refcounts = self._refcounts, None
        if refcounts:
            refcounts.release(self.adapter.revision)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
