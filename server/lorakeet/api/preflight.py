"""The admin routes of common/preflight.py."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Depends, Request

from lorakeet.api.admin import read_body, require_token
from lorakeet.api.registry.errors import refusal
from lorakeet.api.registry.registry import Registry
from lorakeet.common import sources
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Admitted, Candidate, Catalog, Pin
from lorakeet.common.errors import LorakeetError, ModelError
from lorakeet.common.preflight import Fit, FitRequest, SourceProbe
from lorakeet.engine.client import EngineClient
from lorakeet.storage.model import open_model
from lorakeet.storage.origins.peer import PeerOrigin
from lorakeet.storage.paths import StoragePaths

_BASE_SECONDS = 60
"""How long one read of another base's config serves. A change of base asks once for each adapter."""
_FAILED_BASE_SECONDS = 2


@dataclass
class _Base:
    asked_as: object
    version: int
    folder: asyncio.Task[Path]
    read_at: float = 0

    @property
    def is_stale(self) -> bool:
        if not self.read_at or not self.folder.done():
            return False
        lasts = _FAILED_BASE_SECONDS if self.folder.exception() else _BASE_SECONDS
        return time.monotonic() > self.read_at + lasts


class Preflight:
    def __init__(
        self, registry: Registry, engine: EngineClient, paths: StoragePaths, token: AdminToken
    ) -> None:
        self._registry, self._engine, self._paths, self._token = registry, engine, paths, token
        self._base: _Base | None = None
        self._peers: Sequence[str] = ()
        registry.listeners.append(self._on_catalog)

    async def fit(self, request: FitRequest) -> Fit:
        started, base, disk = time.monotonic(), self._read_base(request), self._registry.disk
        try:
            model = await asyncio.shield(base.folder)
        except LorakeetError as error:
            return Fit(base_error=str(error))
        try:
            pin = await self._hold_files(request.adapter)
            try:
                info = await self._engine.fit(
                    str(disk.folder(pin.revision)),
                    model=str(model),
                    model_version=base.version,
                    model_name=sources.model_name(request.base_source),
                )
            finally:
                disk.release(pin.revision)
        except ModelError as error:
            return Fit(base_error=str(error))
        except LorakeetError as error:
            return Fit(refusal=refusal(error))
        seconds = time.monotonic() - started
        return Fit(
            admitted=Admitted(pin=pin, rank=info.rank, size_bytes=info.size_bytes, load_seconds=seconds)
        )

    async def probe(self, candidate: Candidate) -> SourceProbe:
        try:
            sources.parse(candidate.source)  # a resource may not name a folder of the pod
            found = await self._registry.store.probe(
                candidate.source,
                candidate.credentials,
                candidate.pin or Pin(revision=""),
                candidate.confinement,
            )
        except LorakeetError as error:
            return SourceProbe(refusal=refusal(error))
        return SourceProbe(
            changed=found.changed, fingerprint=found.fingerprint, settle_seconds=found.settle_seconds
        )

    def _on_catalog(self, catalog: Catalog) -> None:
        self._peers = catalog.peers

    def _read_base(self, request: FitRequest) -> _Base:
        async def read() -> Path:
            try:
                sources.parse(request.base_source)
                model = await open_model(
                    request.base_source, self._paths, request.base_credentials, config_only=True
                )
                return model.folder
            finally:
                base.read_at = time.monotonic()

        asked_as, last = (request.base_key, request.base_source, request.base_credentials), self._base
        if last and last.asked_as == asked_as and not last.is_stale:
            return last
        base = self._base = _Base(asked_as, last.version + 1 if last else 0, asyncio.create_task(read()))
        return base

    async def _hold_files(self, candidate: Candidate) -> Pin:
        """Puts the adapter on disk, and holds it there.

        The cache and the peers give only what this pod serves to the same tenant already.
        """
        registry, store, pin = self._registry, self._registry.store, candidate.pin
        source, credentials, confinement = candidate.source, candidate.credentials, candidate.confinement
        sources.parse(source)
        owners = {registry.entries[name].tenant for name in registry.names_of(pin.revision)} if pin else set()
        if pin is None or (confinement.tenant if confinement else "") not in owners:
            pin = await store.fetch(source, credentials, confinement, expected=pin)
        store.disk.hold(pin.revision)
        try:
            peers = [PeerOrigin(peer, pin.revision, self._token) for peer in self._peers]
            await store.restore(source, credentials, pin, peers, confinement)
        except BaseException:
            store.disk.release(pin.revision)
            raise
        return pin


def preflight_router(
    registry: Registry, engine: EngineClient, paths: StoragePaths, token: AdminToken
) -> APIRouter:
    router = APIRouter(prefix="/admin", dependencies=[Depends(require_token(token))], include_in_schema=False)
    preflight = Preflight(registry, engine, paths, token)

    @router.post("/fit")
    async def fit(request: Request) -> Fit:
        return await preflight.fit(await read_body(request, FitRequest))

    @router.post("/probe")
    async def probe(request: Request) -> SourceProbe:
        return await preflight.probe(await read_body(request, Candidate))

    return router
