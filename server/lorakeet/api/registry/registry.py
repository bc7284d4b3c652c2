"""The adapter registry: requests acquire adapters from it by name, and the operator updates it by catalog.

A request holds a revision, never a name. So a name can be reassigned or removed at any moment, and the old
revision is freed when its last request ends.
"""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from lorakeet.api.registry.errors import NameTakenError, refusal
from lorakeet.api.registry.loader import Inspect, Key, Loader
from lorakeet.api.registry.names import ANY_TRACK, NameTable, TrackChoice
from lorakeet.api.registry.preloader import Preloader
from lorakeet.api.registry.refcounts import Lease
from lorakeet.common import sources
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Admitted, Candidate, Catalog, Entry, Pin, Refusal, Version
from lorakeet.common.errors import AdapterError
from lorakeet.common.tenants import Confinement
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import AdapterInfo
from lorakeet.storage.store import AdapterStore

MAX_NAME_LENGTH = 256
ADMITTED_SECONDS = 120.0
"""How long a revision stays loaded after its check, waiting for a catalog that names it."""
PEER_COPY_SECONDS = 30.0
"""The longest that a new pod stays unready while it copies overwritten revisions from its peers."""


class Residents(NamedTuple):
    """Served names."""

    warm: list[str]
    """In memory, or to be kept there."""
    on_device: list[str]


class Registry:
    def __init__(
        self,
        engine: EngineClient,
        store: AdapterStore,
        base_names: Sequence[str] = (),
        pod_name: str = "",
        admin_token: AdminToken | None = None,
        inspect: Inspect | None = None,
        base_revision: str = "",
    ) -> None:
        self.base_names, self._pod_name = base_names, pod_name
        self.base_revision = base_revision
        self.listeners: list[Callable[[Catalog], None]] = []
        """Called with each catalog that is applied."""
        self.store, self.disk = store, store.disk
        self._loader = Loader(engine, store, admin_token, inspect)
        self._refcounts = self._loader.refcounts
        self.tiers = self._loader.tiers
        self.metrics = self._loader.metrics
        self._names = NameTable(self._refcounts)
        self.preloader = Preloader(engine, store.disk, self._names, self._loader)
        self.waiting = 0
        """Requests that are waiting for their adapter to load, and so are not in the engine's queue yet."""
        self.catalog_number: int | None = None
        self.has_catalog = False
        """A catalog has been applied, and the initial copy from peers has finished or timed out."""
        self._catalog_names: Collection[str] = ()
        self._admitted: dict[str, asyncio.TimerHandle] = {}
        self._residents: tuple[object, Residents] = None, Residents([], [])
        self._tasks = [
            asyncio.create_task(loop) for loop in (self.preloader.keep_warm(), self.preloader.retry_failed())
        ]

    async def close(self) -> None:
        for timer in self._admitted.values():
            timer.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._loader.close()

    def __contains__(self, name: str) -> bool:
        return name in self._names.entries

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._names.entries

    @property
    def updates(self) -> int:
        """Rises whenever `entries` changes."""
        return self._names.updates

    def is_runtime(self, name: str) -> bool:
        """Whether a flag or a caller loaded it, and not the catalog."""
        return name in self and name not in self._catalog_names

    def sources(self) -> dict[str, str]:
        return {name: entry.stable.source for name, entry in self._names.entries.items()}

    def names_of(self, revision: str) -> Collection[str]:
        return self._names.of(revision)

    def residents(self) -> Residents:
        """Gateways and endpoint pickers ask many times a second, so the lists are kept until they change."""
        state = self.updates, self.tiers.updates, self.catalog_number
        if state != self._residents[0]:

            def names(*revisions: Iterable[str]) -> list[str]:
                return sorted({name for revision in chain(*revisions) for name in self._names.of(revision)})

            host, device = self.tiers.sizes["host"], self.tiers.sizes["device"]
            self._residents = state, Residents(names(host, device, self.preloader.warm), names(device))
        return self._residents[1]

    def info(self, revision: str) -> AdapterInfo:
        """The caller must have a lease on the revision."""
        return self._loader.infos[revision]

    def failures(self) -> dict[str, dict[str, Refusal]]:
        """By the adapter's tenant, which is "" for the deployment's own, and then by revision."""
        found: dict[str, dict[str, Refusal]] = {}
        for key, error in self._loader.failures().items():
            found.setdefault(key.tenant, {}).setdefault(key.revision, refusal(error))
        return found

    def unloadable(self) -> Iterator[tuple[Entry, Refusal]]:
        """The served names of which the latest load failed. A canary's failure counts too."""
        for key, error in self._loader.failures().items():
            for entry in map(self._names.get, self._names.of(key.revision)):
                if any(Key.of(version) == key for version in entry.versions):
                    yield entry, refusal(error)

    def confinement(self, tenant: str) -> Confinement | None:
        return self._loader.confinement(tenant)

    @property
    def mean_adapter_bytes(self) -> int:
        infos = self._loader.infos.values()
        return sum(info.size_bytes for info in infos) // max(1, len(infos))

    async def acquire(self, name: str, choice: TrackChoice = ANY_TRACK) -> Lease:
        """Returns once the adapter is in memory. Only requests for the same revision wait together."""
        version, track = self._names.choose(name, choice)
        revision = version.pin.revision
        lease = Lease(self._refcounts, name, track, revision)
        self.metrics.lookups[(revision in self.disk.sizes and self.tiers.fastest(revision)) or "source"].inc()
        if not self._loader.is_ready(revision):
            self.waiting += 1
            try:
                await self._loader.load(version)
            except BaseException:
                lease.release()
                raise
            finally:
                self.waiting -= 1
        return lease

    async def load(self, name: str, source: str, replace: bool = False) -> None:
        """The name moves only once the new revision is in memory; if that fails, it stays as it was."""
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable() or "," in name:
            raise AdapterError(
                f"an adapter's name must be 1 to {MAX_NAME_LENGTH} printable characters, with no comma"
            )
        self._check_name_available(name, replace)
        try:
            pin = (await self._loader.admit(Candidate(source=source))).pin
        except AdapterError as error:
            raise AdapterError(f"adapter '{name}': {error}") from None
        try:
            self._check_name_available(name, replace)
            self._names.update([Entry(name=name, stable=Version(source=source, pin=pin))])
        finally:
            self._refcounts.remove(pin.revision)

    def unload(self, name: str) -> None:
        self._names.get(name)
        self._check_name_available(name, replace=True)
        self._names.update([], removed=[name])

    async def admit(self, candidate: Candidate) -> Admitted:
        sources.parse(candidate.source)  # a resource may not name a folder of the pod
        admitted = await self._loader.admit(candidate, self._proven_pin(candidate))
        revision = admitted.pin.revision
        self._end_admission(revision)
        self._admitted[revision] = asyncio.get_running_loop().call_later(
            ADMITTED_SECONDS, self._end_admission, revision
        )
        return admitted

    def apply(self, catalog: Catalog) -> None:
        """Switches all names to the catalog's revisions at once. Revisions are loaded later, or on demand."""
        first = self.catalog_number is None
        if self.catalog_number is not None and catalog.number < self.catalog_number:
            return
        entries = catalog.entries(self.base_revision)
        for entry in entries.values():
            for version in entry.versions if entry.tenant else ():
                version.tenant = entry.tenant
        changed = [entry for name, entry in entries.items() if self._names.entries.get(name) != entry]
        busy = [entry for entry in changed if self._in_memory(entry.name)]
        self._names.update(changed, removed=[name for name in self._catalog_names if name not in entries])
        self.catalog_number, self._catalog_names = catalog.number, entries.keys()
        self._loader.set_source_access(catalog)
        self.preloader.plan(
            warm=[v for entry in entries.values() if self._pod_name in entry.warm_on for v in entry.versions],
            replacements=[version for entry in busy for version in entry.versions],
        )
        for revision in [revision for revision in self._admitted if self._names.of(revision)]:
            self._end_admission(revision)
        for listener in self.listeners:
            listener(catalog)
        if first:
            # Delay readiness only in a new pod. A restarted container still has its disk cache, and its
            # becoming ready ends no old pod.
            self.has_catalog = bool(self.disk.sizes) or not (entries and catalog.peers)
            copying = asyncio.create_task(self.preloader.copy_from_peers())
            self._tasks += [copying, asyncio.create_task(self._ready_after(copying))]

    def _proven_pin(self, candidate: Candidate) -> Pin | None:
        """The candidate's pin, if its source is known to have given those bytes to whoever asks.

        A tenant can write any digest in a resource, and knowing one must not be enough to get the weights.
        """
        pin, tenant = candidate.pin, candidate.confinement.tenant if candidate.confinement else ""
        if pin is None or (pin.locator and not candidate.confinement):
            return pin
        if candidate.confinement != self.confinement(tenant):
            return None  # the tenant's rights have changed since this pod's catalog
        for name in self._names.of(pin.revision):
            for version in self._names.get(name).versions:
                if (version.pin.revision, version.source, version.tenant) == (
                    pin.revision,
                    candidate.source,
                    tenant,
                ):
                    return pin if pin.locator else version.pin
        return None

    async def _ready_after(self, copying: asyncio.Task[None]) -> None:
        await asyncio.wait([copying], timeout=PEER_COPY_SECONDS)
        self.has_catalog = True

    def _in_memory(self, name: str) -> bool:
        return name in self and self.tiers.in_memory(self._names.get(name).stable.pin.revision)

    def _end_admission(self, revision: str) -> None:
        if timer := self._admitted.pop(revision, None):
            timer.cancel()
            self._refcounts.remove(revision)

    def _check_name_available(self, name: str, replace: bool) -> None:
        if name in self.base_names:
            raise NameTakenError(f"'{name}' is the base model's name. Choose another")
        if name in self._catalog_names:
            raise NameTakenError(f"'{name}' belongs to a LoRAAdapter resource. Change that instead")
        if name in self and not replace:
            raise NameTakenError(
                f"an adapter named '{name}' is already loaded. Set load_inplace to replace it"
            )
