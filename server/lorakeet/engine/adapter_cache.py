"""Decides which adapters are in host and in device memory. It touches no tensor, and never waits.

Requests stand in one line, in the order of their arrival. A request takes a hold on its adapter as soon as
all held adapters fit the device budget together; while it cannot, nobody behind it can either. So a request
waits for room only until requests that came before it have ended, however busy the warm adapters are.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from lorakeet.adapters.allocator import Extent, Move, PoolAllocator
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.common.errors import AdapterError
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

_NOT_INSPECTED = AdapterMetadata(0, 0, 0, False, False, None)


class Store(Protocol):
    """`AdapterMemory`, on all ranks at once."""

    def inspect(self, folder: str) -> Future[AdapterMetadata]: ...
    def squared_norms(self, folder: str) -> Future[SquaredNorms]: ...
    def pack(
        self, folder: str, extents: list[Extent], squared_norms: SquaredNorms | None
    ) -> Future[None]: ...
    def upload(self, extents: list[Extent], target: Extent) -> Future[None]: ...
    def compact(self, moves: list[Move]) -> None: ...


@dataclass(eq=False)
class CachedAdapter:
    """One revision. `host` and `device` are set from when their memory is taken, before it is filled."""

    revision: str
    folder: str
    metadata: AdapterMetadata = _NOT_INSPECTED
    squared_norms: SquaredNorms | None = None
    host: list[Extent] | None = None
    device: Extent | None = None
    on_device: bool = False
    task: tuple[Future[Any], Callable[["CachedAdapter", Any], None]] | None = None
    since: float = 0.0
    queued: set[int] = field(default_factory=set)
    holders: set[int] = field(default_factory=set)
    loads: list[int] = field(default_factory=list)
    dropped: bool = False

    @property
    def units(self) -> int:
        return self.metadata.units


class AdapterCache:
    def __init__(
        self,
        store: Store,
        host_bytes: int,
        device_bytes: int,
        ranks: int,
        vocab: int,
        emit: Callable[[Event], None],
    ) -> None:
        """The budgets are those of one rank."""
        self._store, self._ranks, self._vocab, self._emit = store, ranks, vocab, emit
        self._spaces = {
            "device": PoolAllocator(device_bytes // UNIT),
            "host": PoolAllocator(host_bytes // UNIT),
        }
        self._slots: OrderedDict[str, CachedAdapter] = OrderedDict()
        """The least recently used first."""
        self._requests: dict[int, CachedAdapter] = {}
        self._line: dict[int, CachedAdapter] = {}
        self._held_units = 0
        self._unsettled: dict[CachedAdapter, None] = {}
        """Those with something still to happen, in the order in which they asked."""
        self._ready: list[int] = []
        self._refused: list[int] = []
        self.warm: frozenset[str] = frozenset()

    @property
    def busy(self) -> bool:
        return bool(self._unsettled or self._line or self._ready)

    @property
    def tasks(self) -> list[Future[Any]]:
        return [slot.task[0] for slot in self._unsettled if slot.task]

    @property
    def wanted(self) -> set[CachedAdapter]:
        return set(self._requests.values())

    def vocab_size(self, slot: CachedAdapter | None) -> int:
        return slot.metadata.vocabulary.size if slot and slot.metadata.vocabulary else self._vocab

    def request(self, request: int, ref: AdapterRef) -> CachedAdapter:
        """`advance` returns the request once its adapter is on the device, where it stays until `release`."""
        slot = self._requests[request] = self._line[request] = self._slot(ref)
        slot.queued.add(request)
        return slot

    def load(self, command: int, ref: AdapterRef) -> None:
        """Brings it to host memory, and on to the device if that evicts nothing."""
        self._slot(ref).loads.append(command)

    def release(self, request: int) -> None:
        if slot := self._requests.pop(request, None):
            self._line.pop(request, None)
            slot.queued.discard(request)
            if slot.holders == {request}:
                self._held_units -= slot.units
            slot.holders.discard(request)
            self._slots.move_to_end(slot.revision)
            if slot.dropped:
                self._unsettled[slot] = None

    def drop(self, revision: str) -> None:
        if slot := self._slots.get(revision):
            slot.dropped = True
            self._unsettled[slot] = None

    def advance(self) -> tuple[list[int], list[int]]:
        """Returns the requests that can run now, and those that have been told that they never will."""
        for slot in [slot for slot in self._unsettled if slot.task and slot.task[0].done()]:
            self._end_task(slot)
        self._grant_holds()
        for slot in list(self._unsettled):
            if not slot.task and self._next_stage(slot):
                self._settle(slot)
        ready = [request for request in self._ready if request in self._requests]
        refused, self._ready, self._refused = self._refused, [], []
        return ready, refused

    def _slot(self, ref: AdapterRef) -> CachedAdapter:
        slot = self._slots.setdefault(ref.revision, CachedAdapter(ref.revision, ref.folder))
        self._slots.move_to_end(ref.revision)
        slot.folder, slot.dropped = ref.folder, False
        self._unsettled[slot] = None
        return slot

    def _grant_holds(self) -> None:
        granted = []
        for request, slot in self._line.items():
            if not slot.units:
                continue
            if not slot.holders:
                if self._held_units + slot.units > self._spaces["device"].capacity:
                    break
                self._held_units += slot.units
            granted.append(request)
            slot.queued.remove(request)
            slot.holders.add(request)
            if slot.on_device:
                self._ready.append(request)
            else:
                self._unsettled[slot] = None
        for request in granted:
            del self._line[request]

    def _next_stage(self, slot: CachedAdapter) -> bool:
        """Starts what the slot needs next, if it can. True when it needs nothing."""
        if slot.on_device or not (slot.holders or slot.loads or (slot.queued and not slot.units)):
            return True
        if not slot.units:
            self._start(slot, self._store.inspect(slot.folder), self._inspected)
        elif slot.host is None and slot.metadata.needs_norm_reduction and not slot.squared_norms:
            self._start(slot, self._store.squared_norms(slot.folder), self._summed)
        elif slot.host is None:
            if self._evict("host", slot.units):
                slot.host = self._spaces["host"].allocate_scattered(slot.units)
                self._start(slot, self._store.pack(slot.folder, slot.host, slot.squared_norms), self._packed)
                slot.squared_norms = None
        elif not slot.holders and self._spaces["device"].free < slot.units:
            return True
        elif self._evict("device", slot.units) and (extent := self._place(slot.units)):
            slot.device = extent
            self._start(slot, self._store.upload(slot.host, extent), self._uploaded)
        return False

    def _place(self, units: int) -> Extent | None:
        space = self._spaces["device"]
        if extent := space.take(units):
            return extent
        if any(slot.device and not slot.on_device for slot in self._unsettled):
            return None  # What is being uploaded cannot be moved.
        self._store.compact(space.compact_for(units))
        return space.take(units)

    def _evict(self, tier: Tier, units: int) -> bool:
        """Frees that much, least recently used first and warm ones last; or frees nothing."""
        missing = units - self._spaces[tier].free
        if missing <= 0:
            return True
        if tier == "device":
            idle = [slot for slot in self._slots.values() if slot.on_device and not slot.holders]
        else:
            awaited = {slot for slot in self._unsettled if not slot.on_device}
            idle = [slot for slot in self._slots.values() if slot.host and slot not in awaited]
        if sum(slot.units for slot in idle) < missing:
            return False
        for slot in sorted(idle, key=lambda slot: (slot.revision in self.warm, bool(slot.queued))):
            if self._spaces[tier].free >= units:
                break
            self._free(slot, tier)
            self._forget_if_idle(slot)
        return True

    def _free(self, slot: CachedAdapter, tier: Tier) -> None:
        if tier == "host":
            extents, slot.host = slot.host or [], None
        else:
            extents, slot.device, slot.on_device = [slot.device] if slot.device else [], None, False
        for extent in extents:
            self._spaces[tier].release(extent)
        if extents:
            self._emit(Residency(slot.revision, tier, 0))

    def _forget_if_idle(self, slot: CachedAdapter) -> None:
        if not (slot.host or slot.device or slot.queued or slot.holders or slot in self._unsettled):
            del self._slots[slot.revision]

    def _settle(self, slot: CachedAdapter) -> None:
        del self._unsettled[slot]
        for command in slot.loads:
            self._emit(
                Loaded(
                    command,
                    AdapterInfo(
                        slot.metadata.rank, self._size(slot), self.vocab_size(slot), slot.metadata.warnings
                    ),
                )
            )
        slot.loads.clear()
        if slot.dropped and not (slot.holders or slot.queued):
            self._free(slot, "host")
            self._free(slot, "device")
        self._forget_if_idle(slot)

    def _start(
        self, slot: CachedAdapter, task: Future[Any], then: Callable[[CachedAdapter, Any], None]
    ) -> None:
        slot.task, slot.since = (task, then), time.perf_counter()

    def _end_task(self, slot: CachedAdapter) -> None:
        assert slot.task
        (task, then), slot.task = slot.task, None
        try:
            then(slot, task.result())
        except AdapterError as error:
            self._fail(slot, str(error))
        except Exception as error:
            logger.exception("Loading adapter %s has failed", slot.revision)
            self._fail(slot, f"it cannot be loaded: {error!r}")

    def _inspected(self, slot: CachedAdapter, metadata: AdapterMetadata) -> None:
        units = metadata.units
        for tier, space in self._spaces.items():
            if units > space.capacity:
                raise AdapterError(
                    f"it needs {units * UNIT / 2**20:,.1f} MiB on each rank, but the {tier} budget for "
                    f"adapters is {space.capacity * UNIT / 2**20:,.1f} MiB. Raise --adapter-{tier}-memory "
                    f"(spec.adapters.{tier}Memory)"
                )
        slot.metadata = metadata

    def _summed(self, slot: CachedAdapter, squared_norms: SquaredNorms) -> None:
        slot.squared_norms = squared_norms

    def _packed(self, slot: CachedAdapter, _: None) -> None:
        self._emit(LoadStageDone(slot.revision, "pack", time.perf_counter() - slot.since))
        self._emit(Residency(slot.revision, "host", self._size(slot)))

    def _uploaded(self, slot: CachedAdapter, _: None) -> None:
        slot.on_device = True
        self._ready += slot.holders
        self._emit(LoadStageDone(slot.revision, "upload", time.perf_counter() - slot.since))
        self._emit(Residency(slot.revision, "device", self._size(slot)))

    def _fail(self, slot: CachedAdapter, message: str) -> None:
        requests = [*slot.queued, *slot.holders]
        for waiter in requests + slot.loads:
            self._emit(Failed(waiter, "adapter", message))
        for request in requests:
            self.release(request)
        self._refused += requests
        slot.loads.clear()
        slot.dropped = True

    def _size(self, slot: CachedAdapter) -> int:
        return slot.units * UNIT * self._ranks
