"""Loads a revision from its source into the engine. Concurrent requests for it share one load."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from lorakeet.api.registry.metrics import AdapterMetrics
from lorakeet.api.registry.refcounts import RefCounts
from lorakeet.api.registry.tiers import Tiers
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Admitted, Candidate, Catalog, Credentials, Pin, Version
from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.common.tenants import Confinement
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import AdapterInfo, AdapterRef, Drop, LoadStageDone
from lorakeet.storage.origins.peer import PeerOrigin
from lorakeet.storage.store import AdapterStore

logger = logging.getLogger(__name__)

MAX_BACKOFF_SECONDS = 30.0


class Key(NamedTuple):
    """One source's failure says nothing of another with the same bytes, or of other rights to it."""

    revision: str
    source: str
    secret: str | None
    tenant: str

    @classmethod
    def of(cls, version: Version) -> "Key":
        return cls(version.pin.revision, version.source, version.secret, version.tenant)


Inspect = Callable[[AdapterRef], Awaitable[object]]
"""Checks the files that the engine does not read, such as a tokenizer's. Raises AdapterError."""


@dataclass
class _Failure:
    error: LorakeetError
    backoff: float
    retry_at: float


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
        """By revision: every referenced revision that has been loaded at least once."""
        self._secrets: dict[str, Credentials] = {}
        self._peers: Sequence[str] = ()
        self._confinements: dict[str, Confinement] = {}
        self._in_flight: dict[Key, asyncio.Task[None]] = {}
        self._failures: dict[str, dict[Key, _Failure]] = {}
        engine.subscribe(
            LoadStageDone, lambda event: self.metrics.seconds[event.stage].observe(event.seconds)
        )

    async def close(self) -> None:
        for task in self._in_flight.values():
            task.cancel()
        await asyncio.gather(*self._in_flight.values(), return_exceptions=True)

    def set_source_access(self, catalog: Catalog) -> None:
        tenants = catalog.tenancy.tenants if catalog.tenancy else []
        confinements = {one.name: Confinement(tenant=one.name, sources=one.sources) for one in tenants}
        access = catalog.secrets, catalog.peers, confinements
        if access != (self._secrets, self._peers, self._confinements):
            self._secrets, self._peers, self._confinements = access
            for failures in self._failures.values():
                for failure in failures.values():
                    failure.retry_at = 0.0

    def confinement(self, tenant: str) -> Confinement | None:
        """A tenant that the catalog does not list may read nothing with the pods' rights."""
        return self._confinements.get(tenant) or Confinement(tenant=tenant) if tenant else None

    def is_ready(self, revision: str) -> bool:
        return revision in self.infos and self.tiers.in_memory(revision) and self._store.disk.has(revision)

    def failures(self) -> dict[Key, LorakeetError]:
        """Where the latest attempt failed."""
        return {key: one.error for failures in self._failures.values() for key, one in failures.items()}

    async def source_changed(self, version: Version) -> bool:
        return await self._store.source_changed(
            version.source, self._credentials(version), version.pin, self.confinement(version.tenant)
        )

    async def load(self, version: Version) -> None:
        """Loads a revision that the caller holds. A failure is cached, and raised again during a backoff."""
        key = Key.of(version)
        if key not in self._in_flight:
            failure = self._failures.get(key.revision, {}).get(key)
            if failure and time.monotonic() < failure.retry_at:
                raise failure.error.with_traceback(None)
            self._start_load(key, version)
        await asyncio.shield(self._in_flight[key])

    async def admit(self, candidate: Candidate, proven: Pin | None = None) -> Admitted:
        """Fetches and validates a source. On success the caller owns one reference to the revision.

        Only a `proven` pin may come from the cache or a peer: they ask for nothing but its digest.
        """
        source, credentials, confinement = candidate.source, candidate.credentials, candidate.confinement
        started, pin = time.monotonic(), proven
        with self._record_metrics(source):
            if pin is None:
                pin = await self._store.fetch(
                    source,
                    credentials,
                    confinement,
                    expected=candidate.pin,
                    fingerprint=candidate.fingerprint,
                )
                self.metrics.seconds["fetch"].observe(time.monotonic() - started)
            with self.refcounts.holding(pin.revision):
                info = await self._fetch_and_load(source, credentials, pin, confinement)
                self.refcounts.add(pin.revision)
        seconds = time.monotonic() - started
        return Admitted(
            pin=pin,
            rank=info.rank,
            size_bytes=info.size_bytes,
            load_seconds=seconds,
            warnings=list(info.warnings),
        )

    def _start_load(self, key: Key, version: Version) -> None:
        """The load continues even if its waiters are cancelled, so it holds its own reference to the
        revision.
        """
        revision = version.pin.revision

        async def run() -> None:
            with self._record_metrics(version.source):
                await self._fetch_and_load(
                    version.source, self._credentials(version), version.pin, self.confinement(version.tenant)
                )

        def on_done(task: asyncio.Task[None]) -> None:
            del self._in_flight[key]
            if not task.cancelled() and isinstance(error := task.exception(), LorakeetError):
                failures = self._failures.setdefault(revision, {})
                backoff = min(2 * failures[key].backoff, MAX_BACKOFF_SECONDS) if key in failures else 1.0
                failures[key] = _Failure(error, backoff, time.monotonic() + backoff)
            self.refcounts.release(revision)

        self.refcounts.hold(revision)
        self._in_flight[key] = asyncio.create_task(run())
        self._in_flight[key].add_done_callback(on_done)

    async def _fetch_and_load(
        self, source: str, credentials: Credentials, pin: Pin, confinement: Confinement | None
    ) -> AdapterInfo:
        try:
            return await self._fetch_and_load_once(source, credentials, pin, confinement)
        except AdapterError:
            if self._store.disk.has(pin.revision) or pin.revision not in self._store.disk.sizes:
                raise
        # The cached files were damaged while they were being read, so the refusal was not about the adapter.
        return await self._fetch_and_load_once(source, credentials, pin, confinement)

    async def _fetch_and_load_once(
        self, source: str, credentials: Credentials, pin: Pin, confinement: Confinement | None
    ) -> AdapterInfo:
        revision, disk = pin.revision, self._store.disk
        if not disk.has(revision):
            started = time.monotonic()
            token = self._admin_token
            peers = [PeerOrigin(peer, revision, token) for peer in self._peers] if token else []
            await self._store.restore(source, credentials, pin, peers, confinement)
            self.metrics.seconds["fetch"].observe(time.monotonic() - started)
        adapter = AdapterRef(revision, str(disk.folder(revision)))
        if self._inspect:
            await self._inspect(adapter)
        self.infos[revision] = await self._engine.load(adapter, confinement.tenant if confinement else "")
        self._failures.pop(revision, None)
        return self.infos[revision]

    @contextmanager
    def _record_metrics(self, source: str) -> Iterator[None]:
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
        # If the Secret is gone, try what the adapter may read without one. The pin fixes the content.
        return self._secrets.get(version.secret or "", {})

    def _free(self, revision: str) -> None:
        self._engine.send(Drop(revision))
        self._store.disk.remove(revision)
        self.infos.pop(revision, None)
        self._failures.pop(revision, None)
