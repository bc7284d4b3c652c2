"""Decides which adapters are in host memory and which on the device. It never waits, and loads no torch.

An adapter passes three stages, which `AdapterStore` runs in other threads: it is inspected, packed into host
memory, and uploaded. The scheduler pins the adapters of the sequences that it runs. Pinned adapters always
fit the device budget together, and `eviction` chooses among the others.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lorakeet.adapters.allocator import Extent, Move, PoolAllocator
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.common.errors import AdapterError
from lorakeet.engine.eviction import choose_victims
from lorakeet.engine.messages import (
    AdapterInfo,
    AdapterRef,
    Event,
    Failed,
    Loaded,
    LoadStageDone,
    Residency,
    Tier,
)
from lorakeet.kernels.packed import UNIT

logger = logging.getLogger(__name__)

_NOT_INSPECTED = AdapterMetadata(
    units=0, rank=0, linear_rank=0, has_dora_bias_or_norm=False, needs_norm_reduction=False, vocabulary=None
)


class AdapterStore(Protocol):
    """`AdapterMemory`, on all ranks at once."""

    def inspect(self, folder: str) -> Future[AdapterMetadata]: ...
    def squared_norms(self, folder: str) -> Future[SquaredNorms]: ...
    def pack(
        self, folder: str, extents: list[Extent], squared_norms: SquaredNorms | None
    ) -> Future[None]: ...
    def upload(self, extents: list[Extent], target: Extent) -> Future[None]: ...
    def compact(self, moves: list[Move]) -> None: ...


class _Task(NamedTuple):
    future: Future[Any]
    on_done: Callable[["CachedAdapter", Any], None]


@dataclass(eq=False)
class CachedAdapter:
    """One revision."""

    revision: str
    folder: str
    tenant: str = ""
    """The first tenant that asked for it, whose share of memory it counts against."""
    metadata: AdapterMetadata = _NOT_INSPECTED
    squared_norms: SquaredNorms | None = None
    host: list[Extent] | None = None
    device: Extent | None = None
    """`host` and `device` are set when the memory is allocated, before it is filled."""
    on_device: bool = False
    """The upload has finished."""
    task: _Task | None = None
    task_started: float = 0.0
    requests: set[int] = field(default_factory=set)
    """All unfinished requests that use it."""
    pins: set[int] = field(default_factory=set)
    """Those of them that keep it on the device."""
    loads: list[int] = field(default_factory=list)
    """The `Load` commands that wait for it."""
    dropped: bool = False

    @property
    def units(self) -> int:
        """0 until it has been inspected."""
        return self.metadata.units


class AdapterCache:
    def __init__(
        self,
        store: AdapterStore,
        emit: Callable[[Event], None],
        *,
        host_bytes: int,
        device_bytes: int,
        tp_size: int,
        vocab_size: int,
    ) -> None:
        """The budgets are those of one rank."""
        self._store, self._emit, self._tp_size, self._vocab_size = store, emit, tp_size, vocab_size
        self._pools = {
            "device": PoolAllocator(device_bytes // UNIT),
            "host": PoolAllocator(host_bytes // UNIT),
        }
        self._adapters: OrderedDict[str, CachedAdapter] = OrderedDict()
        """By revision, least recently used first."""
        self._by_request: dict[int, CachedAdapter] = {}
        self._pinned_units = 0
        self._pending: dict[CachedAdapter, None] = {}
        """Those that may have a stage to start or to finish, in the order in which they were asked for."""
        self._inspected_requests: list[int] = []
        self._failed_requests: list[int] = []
        self.keep_warm: frozenset[str] = frozenset()
        """Revisions that are evicted last."""

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    @property
    def futures(self) -> list[Future[Any]]:
        return [adapter.task.future for adapter in self._pending if adapter.task]

    @property
    def requested(self) -> set[CachedAdapter]:
        return set(self._by_request.values())

    def vocab_size(self, adapter: CachedAdapter | None) -> int:
        return (
            adapter.metadata.vocabulary.size if adapter and adapter.metadata.vocabulary else self._vocab_size
        )

    def add_request(self, request_id: int, ref: AdapterRef, tenant: str = "") -> CachedAdapter:
        """`poll` returns the request once its adapter has been inspected. From then on it can be pinned."""
        adapter = self._by_request[request_id] = self._get(ref, tenant)
        adapter.requests.add(request_id)
        if adapter.units:
            self._inspected_requests.append(request_id)
        return adapter

    def pin(self, request_id: int) -> bool:
        """Reserves device memory for the request's adapter, and loads it.

        False if pinned ones leave no room.
        """
        adapter = self._by_request[request_id]
        if not adapter.pins:
            if self._pinned_units + adapter.units > self._pools["device"].capacity:
                return False
            self._pinned_units += adapter.units
        adapter.pins.add(request_id)
        if not adapter.on_device:
            self._pending[adapter] = None
        return True

    def unpin(self, request_id: int) -> None:
        """A request that has no pin is ignored."""
        if (adapter := self._by_request.get(request_id)) and request_id in adapter.pins:
            adapter.pins.remove(request_id)
            self._pinned_units -= 0 if adapter.pins else adapter.units
            self._adapters.move_to_end(adapter.revision)

    def remove_request(self, request_id: int) -> None:
        self.unpin(request_id)
        if adapter := self._by_request.pop(request_id, None):
            adapter.requests.remove(request_id)
            if adapter.dropped:
                self._pending[adapter] = None
            self._forget_if_unused(adapter)

    def load(self, command_id: int, ref: AdapterRef, tenant: str = "") -> None:
        """Brings it to host memory, and on to the device if that evicts nothing."""
        self._get(ref, tenant).loads.append(command_id)

    def drop(self, revision: str) -> None:
        """Frees its memory once its last request has finished."""
        if adapter := self._adapters.get(revision):
            adapter.dropped = True
            self._pending[adapter] = None

    def poll(self) -> tuple[list[int], list[int]]:
        """Advances the loads. Returns the requests whose adapter has been inspected, and the failed ones."""
        for adapter in [adapter for adapter in self._pending if adapter.task and adapter.task.future.done()]:
            self._finish_task(adapter)
        for adapter in list(self._pending):
            if not adapter.task and self._start_next_stage(adapter):
                self._settle(adapter)
        inspected = [request_id for request_id in self._inspected_requests if request_id in self._by_request]
        failed, self._inspected_requests, self._failed_requests = self._failed_requests, [], []
        return inspected, failed

    def _get(self, ref: AdapterRef, tenant: str) -> CachedAdapter:
        adapter = self._adapters.setdefault(ref.revision, CachedAdapter(ref.revision, ref.folder))
        self._adapters.move_to_end(ref.revision)
        adapter.folder, adapter.dropped, adapter.tenant = ref.folder, False, adapter.tenant or tenant
        self._pending[adapter] = None
        return adapter

    def _start_next_stage(self, adapter: CachedAdapter) -> bool:
        """Starts the stage that the adapter needs next, if there is memory for it. True if it needs none.

        For a request that is still queued, and for a `Load` on its way to the device, it evicts nothing.
        """
        if adapter.on_device or not (adapter.requests or adapter.loads):
            return True
        if not adapter.units:
            self._start_task(adapter, self._store.inspect(adapter.folder), self._on_inspected)
        elif adapter.host is None:
            if not (adapter.pins or adapter.loads) and self._pools["host"].free < adapter.units:
                return True
            self._start_packing(adapter)
        elif not adapter.pins and self._pools["device"].free < adapter.units:
            return True
        elif self._evict("device", adapter) and (extent := self._allocate_on_device(adapter.units)):
            adapter.device = extent
            self._start_task(adapter, self._store.upload(adapter.host, extent), self._on_uploaded)
        return False

    def _start_packing(self, adapter: CachedAdapter) -> None:
        if adapter.metadata.needs_norm_reduction and not adapter.squared_norms:
            self._start_task(adapter, self._store.squared_norms(adapter.folder), self._on_squared_norms)
        elif self._evict("host", adapter):
            adapter.host = self._pools["host"].allocate_scattered(adapter.units)
            packing = self._store.pack(adapter.folder, adapter.host, adapter.squared_norms)
            self._start_task(adapter, packing, self._on_packed)
            adapter.squared_norms = None

    def _allocate_on_device(self, units: int) -> Extent | None:
        pool = self._pools["device"]
        if extent := pool.take(units):
            return extent
        if any(adapter.device and not adapter.on_device for adapter in self._pending):
            return None  # Compaction cannot move an adapter that is being uploaded.
        self._store.compact(pool.compact_for(units))
        return pool.take(units)

    def _evict(self, tier: Tier, incoming: CachedAdapter) -> bool:
        """Makes room for an adapter, or frees nothing.

        Warm adapters go last, and before them those with requests.
        """
        missing = incoming.units - self._pools[tier].free
        if missing <= 0:
            return True
        if tier == "device":
            resident = [adapter for adapter in self._adapters.values() if adapter.device]
            evictable = [adapter for adapter in resident if adapter.on_device and not adapter.pins]
        else:
            resident = [adapter for adapter in self._adapters.values() if adapter.host]
            evictable = [adapter for adapter in resident if adapter.on_device or adapter not in self._pending]
        evictable.sort(key=lambda one: (one.revision in self.keep_warm, bool(one.requests)))
        # Loads end by themselves, so host memory is worth waiting for. A pin has been promised its room.
        victims = choose_victims(incoming, missing, resident, evictable, may_wait=tier == "host")
        for adapter in victims:
            self._free(adapter, tier)
            self._forget_if_unused(adapter)
        return bool(victims)

    def _free(self, adapter: CachedAdapter, tier: Tier) -> None:
        if tier == "host":
            extents, adapter.host = adapter.host or [], None
        else:
            extents, adapter.device, adapter.on_device = (
                [adapter.device] if adapter.device else [],
                None,
                False,
            )
        for extent in extents:
            self._pools[tier].release(extent)
        if extents:
            self._emit(Residency(adapter.revision, tier, 0))

    def _forget_if_unused(self, adapter: CachedAdapter) -> None:
        if not (adapter.host or adapter.device or adapter.requests or adapter in self._pending):
            del self._adapters[adapter.revision]

    def _settle(self, adapter: CachedAdapter) -> None:
        """For an adapter that needs no further stage: answers its `Load`s, and carries out a `Drop`."""
        del self._pending[adapter]
        metadata = adapter.metadata
        for command_id in adapter.loads:
            info = AdapterInfo(
                metadata.rank,
                self._size_bytes(adapter),
                self.vocab_size(adapter),
                metadata.warnings,
                metadata.num_labels,
            )
            self._emit(Loaded(command_id, info))
        adapter.loads.clear()
        if adapter.dropped and not adapter.requests:
            self._free(adapter, "host")
            self._free(adapter, "device")
        self._forget_if_unused(adapter)

    def _start_task(
        self, adapter: CachedAdapter, future: Future[Any], on_done: Callable[[CachedAdapter, Any], None]
    ) -> None:
        adapter.task, adapter.task_started = _Task(future, on_done), time.perf_counter()

    def _finish_task(self, adapter: CachedAdapter) -> None:
        assert adapter.task
        task, adapter.task = adapter.task, None
        try:
            task.on_done(adapter, task.future.result())
        except AdapterError as error:
            self._fail(adapter, str(error))
        except Exception as error:
            logger.exception("Loading adapter %s has failed", adapter.revision)
            self._fail(adapter, f"it cannot be loaded: {error!r}")

    def _on_inspected(self, adapter: CachedAdapter, metadata: AdapterMetadata) -> None:
        for tier, pool in self._pools.items():
            if metadata.units > pool.capacity:
                raise AdapterError(
                    f"it needs {metadata.units * UNIT / 2**20:,.1f} MiB on each rank, but the {tier} "
                    f"budget for adapters is {pool.capacity * UNIT / 2**20:,.1f} MiB. "
                    f"Raise --adapter-{tier}-memory (spec.adapters.{tier}Memory)"
                )
        adapter.metadata = metadata
        self._inspected_requests += sorted(adapter.requests)

    def _on_squared_norms(self, adapter: CachedAdapter, squared_norms: SquaredNorms) -> None:
        adapter.squared_norms = squared_norms

    def _on_packed(self, adapter: CachedAdapter, _: None) -> None:
        self._emit(LoadStageDone(adapter.revision, "pack", time.perf_counter() - adapter.task_started))
        self._emit(Residency(adapter.revision, "host", self._size_bytes(adapter)))

    def _on_uploaded(self, adapter: CachedAdapter, _: None) -> None:
        adapter.on_device = True
        self._emit(LoadStageDone(adapter.revision, "upload", time.perf_counter() - adapter.task_started))
        self._emit(Residency(adapter.revision, "device", self._size_bytes(adapter)))

    def _fail(self, adapter: CachedAdapter, message: str) -> None:
        """Its memory is freed and it is forgotten, so a later request tries its files again."""
        requests = sorted(adapter.requests)
        for waiter in requests + adapter.loads:
            self._emit(Failed(waiter, "adapter", message))
        for request_id in requests:
            self.remove_request(request_id)
        self._failed_requests += requests
        adapter.loads.clear()
        adapter.dropped = True

    def _size_bytes(self, adapter: CachedAdapter) -> int:
        return adapter.units * UNIT * self._tp_size
