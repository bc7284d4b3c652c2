"""Background loads: warm adapters, replacements of adapters in use, and revisions that only peers have."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from lorakeet.api.registry.loader import Loader
from lorakeet.api.registry.names import NameTable
from lorakeet.common.catalog import Version
from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import KeepWarm
from lorakeet.storage.disk import DiskCache

_CONCURRENCY = 4
_INTERVAL_SECONDS = 2.0


class Preloader:
    def __init__(self, engine: EngineClient, disk: DiskCache, names: NameTable, loader: Loader) -> None:
        self._engine, self._disk, self._names, self._loader = engine, disk, names, loader
        self.warm: dict[str, Version] = {}
        """By revision."""
        self._replacements: dict[str, Version] = {}
        self._copied_from_peers: set[str] = set()
        self._changed = asyncio.Event()

    def plan(self, warm: Iterable[Version], replacements: Iterable[Version]) -> None:
        before, self.warm = self.warm, {version.pin.revision: version for version in warm}
        if before.keys() != self.warm.keys():
            self._engine.send(KeepWarm(list(self.warm)))
        self._disk.evict_last = self._copied_from_peers | self.warm.keys()
        self._replacements |= {version.pin.revision: version for version in replacements}
        self._changed.set()

    def _free_bytes(self) -> int:
        """The host memory not used by warm adapters. Others can be evicted, so they do not count."""
        host = self._loader.tiers.sizes["host"]
        return max(
            0, self._engine.info.adapter_host_bytes - sum(host.get(revision, 0) for revision in self.warm)
        )

    async def keep_warm(self) -> None:
        """Runs until it is cancelled."""
        while True:
            self._changed.clear()
            due, self._replacements = self.warm | self._replacements, {}
            # Failed revisions are left to `retry_failed`, so that a dead source does not keep delaying the
            # others.
            failed = {key.revision for key in self._loader.failures()}
            await _for_each(
                (version for revision, version in due.items() if revision not in failed), self._warm
            )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _INTERVAL_SECONDS)

    async def retry_failed(self) -> None:
        """Retries failed loads until cancelled, so that the pod's report recovers without waiting for a
        request.
        """
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            failed = {
                key.revision
                for key, error in self._loader.failures().items()
                if not isinstance(error, AdapterError)
            }
            if failed:
                await _for_each((v for v in self._versions() if v.pin.revision in failed), self._load)

    async def copy_from_peers(self) -> None:
        """Loads the revisions whose source has been overwritten, while the old pods of a rollout still have
        them.
        """

        async def copy(version: Version) -> None:
            if version.pin.revision not in self._disk.sizes and await self._loader.source_changed(version):
                self._copied_from_peers.add(version.pin.revision)
                self._disk.evict_last = self._copied_from_peers | self.warm.keys()
                await self._load(version)

        await _for_each(self._versions(), copy, concurrency=16)

    async def _warm(self, version: Version) -> None:
        revision = version.pin.revision
        # Where warm adapters exceed the budget, loading an evicted one again would only evict another.
        known = self._loader.infos.get(revision)
        if not self._loader.tiers.in_memory(revision) and (
            not known or known.size_bytes <= self._free_bytes()
        ):
            await self._load(version)

    async def _load(self, version: Version) -> None:
        if self._names.of(version.pin.revision):
            with suppress(LorakeetError):  # the loader has logged it, and reports it
                await self._loader.load(version)

    def _versions(self) -> list[Version]:
        return [version for entry in self._names.entries.values() for version in entry.versions]


async def _for_each(
    items: Iterable[Version], act: Callable[[Version], Awaitable[None]], concurrency: int = _CONCURRENCY
) -> None:
    queue = iter(list(items))

    async def work() -> None:
        for item in queue:
            await act(item)

    await asyncio.gather(*(work() for _ in range(concurrency)))
