"""The disk tier: adapters by revision, within a budget of bytes.

    ROOT/SLOT/lock        held by the one process that owns the slot
    ROOT/SLOT/DIGEST/     a whole adapter; it gets this name by one rename
    ROOT/SLOT/tmp*/       being written or removed; swept at start-up

Servers may share ROOT. Each takes the first free slot, so none evicts what another is reading, and a
restarted one finds its own again.

A copy is trusted only while its files' metadata is what it was when their digest was taken. So files that an
earlier process left, or that were deleted, truncated or overwritten since, are hashed again before they are
used. That is also why nothing needs to be synced.
"""

import asyncio
import fcntl
import itertools
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from lorakeet.common.errors import AdapterError
from lorakeet.storage.errors import DiskFullError
from lorakeet.storage.transfer import translate_write_errors

MAX_DEFAULT_BYTES = 50 << 30
_PREFIX = "blake3:"
_DIGEST = re.compile(r"[0-9a-f]{64}")

FileStats = dict[str, tuple[int, int, int]]
"""The size, inode and change time of each file of a folder, by its relative path."""


def file_stats(folder: Path) -> FileStats:
    """Empty if the folder cannot be read."""
    stats: FileStats = {}
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                stats |= {f"{entry.name}/{name}": stat for name, stat in file_stats(Path(entry)).items()}
            else:
                stat = entry.stat()
                stats[entry.name] = stat.st_size, stat.st_ino, stat.st_ctime_ns
    except OSError:
        return {}
    return stats


class DiskCache:
    """Use it from one event loop."""

    def __init__(self, root: Path, budget_bytes: int | None = None, wait_seconds: float = 60.0) -> None:
        """`wait_seconds` is how long a fetch waits for adapters in use to make room."""
        self.sizes: dict[str, int] = {}
        """The size in bytes of each cached revision, least recently used first."""
        with translate_write_errors():
            self._slot, self._lock = _take_slot(root)
            for folder in sorted(self._slot.glob("*/"), key=lambda folder: folder.stat().st_mtime):
                if _DIGEST.fullmatch(folder.name):
                    self.sizes[_PREFIX + folder.name] = sum(
                        size for size, _, _ in file_stats(folder).values()
                    )
                else:
                    shutil.rmtree(folder, ignore_errors=True)
        self.budget_bytes = budget_bytes or min(
            (self._free_bytes() + self.used_bytes) // 2, MAX_DEFAULT_BYTES
        )
        self.evict_last: Collection[str] = ()
        self._verified: dict[str, FileStats] = {}
        self._refcounts = Counter[str]()
        self._reserved = 0
        self._wait_seconds = wait_seconds
        self._reserve_lock = asyncio.Lock()
        self._released = asyncio.Event()

    def close(self) -> None:
        self._lock.close()

    @property
    def used_bytes(self) -> int:
        return sum(self.sizes.values())

    def has(self, revision: str) -> bool:
        """Whether the revision is cached and intact. It costs a `stat` for each file."""
        return revision in self._verified and self._verified[revision] == file_stats(self.folder(revision))

    def folder(self, revision: str) -> Path:
        return self._slot / revision.removeprefix(_PREFIX)

    def copies(self, revision: str) -> list[Path]:
        """This revision's folders in all slots. Other servers may delete theirs at any moment."""
        digest = revision.removeprefix(_PREFIX)
        return list(self._slot.parent.glob(f"*/{digest}")) if _DIGEST.fullmatch(digest) else []

    def mark_verified(self, revision: str, stats: FileStats) -> None:
        """`stats` were read before the files were hashed."""
        if revision in self.sizes:
            self._verified[revision] = stats

    def hold(self, revision: str) -> None:
        """Protects a revision from eviction until `release`. It is reference counted, and need not be cached
        yet.
        """
        self._refcounts[revision] += 1

    def release(self, revision: str) -> None:
        self._refcounts[revision] -= 1
        if not self._refcounts[revision]:
            del self._refcounts[revision]
            if revision in self.sizes:
                self.sizes[revision] = self.sizes.pop(revision)
            self._released.set()

    def remove(self, revision: str) -> asyncio.Future[None]:
        """Removes the revision at once. The future completes when its files have been deleted."""
        trash = self._slot / f"tmp{uuid.uuid4().hex}"
        self._verified.pop(revision, None)
        if self.sizes.pop(revision, None) is not None:
            with suppress(FileNotFoundError, NotADirectoryError):
                self.folder(revision).rename(trash)
            self._released.set()
        return _delete(trash)

    @asynccontextmanager
    async def staging(self, size: int, source: str) -> AsyncIterator[Path]:
        """An empty folder with room for `size` bytes. Unless it is committed, it is removed afterwards."""
        await self._reserve(size, source)
        folder = self._slot / f"tmp{uuid.uuid4().hex}"
        try:
            with translate_write_errors():
                folder.mkdir()
            yield folder
        finally:
            self._reserved -= size
            self._released.set()
            if folder.exists():
                await _delete(folder)

    def commit(self, staged: Path, revision: str, size: int) -> None:
        if not self.has(revision):
            self.remove(revision)
            with translate_write_errors():
                staged.rename(self.folder(revision))
            self.sizes[revision] = size
            self.mark_verified(revision, file_stats(self.folder(revision)))

    async def _reserve(self, size: int, source: str) -> None:
        if size > self.budget_bytes:
            raise AdapterError(
                f"{source} has {size:,} bytes, but the disk budget for adapters is {self.budget_bytes:,}. "
                "Raise --adapter-disk (spec.adapters.disk)"
            )
        try:
            # The lock is FIFO, so that small adapters cannot starve a large one.
            async with asyncio.timeout(self._wait_seconds), self._reserve_lock:
                while (
                    full := size > self._free_bytes()
                ) or self.used_bytes + self._reserved + size > self.budget_bytes:
                    if victim := self._eviction_candidate():
                        await self.remove(victim)
                    elif full:
                        raise DiskFullError(f"the disk is full: {source} needs {size:,} bytes of it")
                    else:
                        self._released.clear()
                        await self._released.wait()
                self._reserved += size
        except TimeoutError:
            raise DiskFullError(
                f"adapters in use fill the disk budget, and leave no room for {source}. "
                "Raise --adapter-disk (spec.adapters.disk)"
            ) from None

    def _eviction_candidate(self) -> str | None:
        idle = (revision for revision in self.sizes if revision not in self._refcounts)
        return min(idle, key=self.evict_last.__contains__, default=None)

    def _free_bytes(self) -> int:
        with translate_write_errors():
            self._slot.mkdir(parents=True, exist_ok=True)
            return shutil.disk_usage(self._slot).free


def _take_slot(root: Path) -> tuple[Path, IO[bytes]]:
    for number in itertools.count():
        slot = root / str(number)
        slot.mkdir(parents=True, exist_ok=True)
        lock = (slot / "lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return slot, lock
    raise AssertionError


def _delete(folder: Path) -> asyncio.Future[None]:
    return asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)
