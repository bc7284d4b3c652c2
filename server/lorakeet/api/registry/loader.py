"""Takes a revision from its source to the engine's memory: once, however many wait for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from lorakeet.api.registry.metrics import AdapterMetrics
from lorakeet.api.registry.refcounts import RefCounts
from lorakeet.api.registry.tiers import Tiers
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Admitted, Credentials, Pin, Version
from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import AdapterInfo, AdapterRef, Drop, LoadStageDone
from lorakeet.storage.origins.peer import PeerOrigin
from lorakeet.storage.store import AdapterStore

logger = logging.getLogger(__name__)

MAX_PAUSE_SECONDS = 30.0

Key = tuple[str, str, str | None]
Inspect = Callable[[AdapterRef], Awaitable[object]]
"""Checks the files that the engine does not read, such as a tokenizer's. Raises AdapterError."""


@dataclass
class _Failure:
    error: LorakeetError
    pause: float
    until: float


class Loader:
    def __init__(
        self,
        engine: EngineClient,
        store: AdapterStore,
        admin_token: AdminToken | None,
        inspect: Inspect | None,
    ) -> None:
        self._engine, self._store, self._admin_token = engine, store, admin_token
        self._inspect = inspect
        self.tiers = Tiers(engine, store.disk)
        self.refcounts = RefCounts(store.disk, self._free)
        self.metrics = AdapterMetrics(self.tiers)
        self.infos: dict[str, AdapterInfo] = {}
        """Of the revisions in use that have ever been loaded."""
        self._secrets: dict[str, Credentials] = {}
        self._peers: Sequence[str] = ()
        self._flights: dict[Key, asyncio.Task[None]] = {}
        self._failures: dict[str, dict[Key, _Failure]] = {}
        engine.subscribe(
            LoadStageDone, lambda event: self.metrics.seconds[event.stage].observe(event.seconds)
        )

    async def close(self) -> None:
        for flight in self._flights.values():
            flight.cancel()
        await asyncio.gather(*self._flights.values(), return_exceptions=True)

    def reach_sources_with(self, secrets: dict[str, Credentials], peers: Sequence[str]) -> None:
        if (secrets, peers) != (self._secrets, self._peers):
            self._secrets, self._peers = secrets, peers
            for failures in self._failures.values():
                for failure in failures.values():
                    failure.until = 0.0

    def is_ready(self, revision: str) -> bool:
        return revision in self.infos and self.tiers.in_memory(revision) and self._store.disk.has(revision)

    def failures(self) -> dict[str, LorakeetError]:
        """By revision, where the latest attempt failed."""
        return {
            revision: next(iter(failures.values())).error for revision, failures in self._failures.items()
        }

    async def has_moved(self, version: Version) -> bool:
        return await self._store.has_moved(version.source, self._credentials(version), version.pin)

    async def load(self, version: Version) -> None:
        """The caller keeps the revision in use. After a failure, the same error comes at once for a while."""
        # Equal bytes from another source, or under other credentials, do not share a fate.
        key = (version.pin.revision, version.source, version.secret)
        if key not in self._flights:
            failure = self._failures.get(key[0], {}).get(key)
            if failure and time.monotonic() < failure.until:
                raise failure.error.with_traceback(None)
            self._start_load(key, version)
        await asyncio.shield(self._flights[key])

    async def admit(self, source: str, credentials: Credentials, pin: Pin | None = None) -> Admitted:
        """Fetches and checks a source. On success the caller owns one use of the revision."""
        started = time.monotonic()
        with self._counted(source):
            if pin is None:
                pin = await self._store.fetch(source, credentials)
                self.metrics.seconds["fetch"].observe(time.monotonic() - started)
            with self.refcounts.holding(pin.revision):
                info = await self._fetch_and_load(source, credentials, pin)
                self.refcounts.add(pin.revision)
        seconds = time.monotonic() - started
        return Admitted(pin=pin, rank=info.rank, size_bytes=info.size_bytes, load_seconds=seconds)

    def _start_load(self, key: Key, version: Version) -> None:
        """The flight goes on if those who wait for it leave, so it holds the revision itself."""
        revision = version.pin.revision

        async def fly() -> None:
            with self._counted(version.source):
                await self._fetch_and_load(version.source, self._credentials(version), version.pin)

        def land(flight: asyncio.Task[None]) -> None:
            del self._flights[key]
            if not flight.cancelled() and isinstance(error := flight.exception(), LorakeetError):
                failures = self._failures.setdefault(revision, {})
                pause = min(2 * failures[key].pause, MAX_PAUSE_SECONDS) if key in failures else 1.0
                failures[key] = _Failure(error, pause, time.monotonic() + pause)
            self.refcounts.release(revision)

        self.refcounts.hold(revision)
        self._flights[key] = asyncio.create_task(fly())
        self._flights[key].add_done_callback(land)

    async def _fetch_and_load(self, source: str, credentials: Credentials, pin: Pin) -> AdapterInfo:
        revision, disk = pin.revision, self._store.disk
        if not (disk.has(revision) and disk.folder(revision).is_dir()):
            started = time.monotonic()
            token = self._admin_token
            siblings = [PeerOrigin(peer, revision, token) for peer in self._peers] if token else []
            await self._store.restore(source, credentials, pin, siblings)
            self.metrics.seconds["fetch"].observe(time.monotonic() - started)
        adapter = AdapterRef(revision, str(disk.folder(revision)))
        if self._inspect:
            await self._inspect(adapter)
        self.infos[revision] = await self._engine.load(adapter)
        self._failures.pop(revision, None)
        return self.infos[revision]

    @contextmanager
    def _counted(self, source: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except LorakeetError as error:
            self.metrics.loads["refused" if isinstance(error, AdapterError) else "error"].inc()
            logger.warning("An adapter was not loaded: %s", error)
            raise
        seconds = time.monotonic() - started
        self.metrics.loads["success"].inc()
        self.metrics.seconds["total"].observe(seconds)
        logger.info("Loaded %s in %.0f ms", source, seconds * 1e3)

    def _credentials(self, version: Version) -> Credentials:
        # With its Secret gone, the pod's own identity may still open the source: the pin says what may come.
        return self._secrets.get(version.secret or "", {})

    def _free(self, revision: str) -> None:
        self._engine.send(Drop(revision))
        self._store.disk.remove(revision)
        self.infos.pop(revision, None)
        self._failures.pop(revision, None)
