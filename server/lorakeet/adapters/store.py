"""One rank's adapter memory. `cache` decides what goes where; this moves the bytes, off the step loop."""

import mmap
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from lorakeet.adapters.match import read_adapter
from lorakeet.adapters.pack import Packing
from lorakeet.adapters.space import Extent, Move
from lorakeet.kernels.packed import UNIT
from lorakeet.models.layout import Layout

_SLIDE_BYTES = 64 << 20


class AdapterStore:
    def __init__(self, layout: Layout, dtype: torch.dtype, pool: Tensor, host_bytes: int) -> None:
        self._layout, self._dtype, self._pool = layout, dtype, pool
        memory = mmap.mmap(-1, host_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._host = torch.frombuffer(memory, dtype=torch.uint8)
        self._measured: dict[str, Packing] = {}
        """The last one, which is usually the next to be packed."""
        self._packer = ThreadPoolExecutor(1, "pack")
        self._uploader = ThreadPoolExecutor(1, "upload")
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        if pool.is_cuda:
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.pinned = self._uploader.submit(self._pin)
        """Pinning gigabytes takes seconds, so it goes on while the model loads."""

    def _pin(self) -> None:
        if self._stream:
            # torch's own pinned allocator would round the budget up to a power of two.
            self._host[:: mmap.PAGESIZE].zero_()
            with torch.cuda.device(self._pool.device):
                torch.cuda.check_error(
                    torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), len(self._host), 0)
                )

    def measure(self, folder: str) -> Future[tuple[int, int]]:
        """Checks all but the values. Gives the largest rank, and the packed size in units."""

        def run() -> tuple[int, int]:
            packing = self._packing(folder)
            self._measured = {folder: packing}
            return packing.rank, packing.units

        return self._packer.submit(run)

    def pack(self, folder: str, extents: list[Extent]) -> Future[None]:
        return self._packer.submit(
            lambda: (self._measured.pop(folder, None) or self._packing(folder)).write(self._rooms(extents))
        )

    def upload(self, extents: list[Extent], target: Extent) -> Future[None]:
        # A step that is under way may still read the adapter that lay there.
        earlier = torch.cuda.current_stream().record_event() if self._stream else None
        room = self._pool[target.start * UNIT : target.end * UNIT]

        def copy() -> None:
            sources = self._rooms(extents)
            for to, source in zip(room.split([len(source) for source in sources]), sources, strict=True):
                to.copy_(source, non_blocking=True)

        def copy_on_stream() -> None:
            assert self._stream and earlier
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(earlier)
                copy()
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

        return self._uploader.submit(copy_on_stream if self._stream else copy)

    def slide(self, moves: list[Move]) -> None:
        """Runs in order with the steps. Source and target may overlap, so each stretch goes by a copy."""
        for source, target, size in moves:
            old, new = (self._pool[start * UNIT : (start + size) * UNIT] for start in (source, target))
            for to, stretch in zip(new.split(_SLIDE_BYTES), old.split(_SLIDE_BYTES), strict=True):
                to.copy_(stretch.clone())

    def close(self) -> None:
        self._packer.shutdown(cancel_futures=True)
        self._uploader.shutdown()
        if self._stream and not self.pinned.exception():
            torch.cuda.cudart().cudaHostUnregister(self._host.data_ptr())

    def _packing(self, folder: str) -> Packing:
        return Packing(read_adapter(Path(folder), self._layout), self._layout, self._dtype)

    def _rooms(self, extents: list[Extent]) -> list[Tensor]:
        return [self._host[extent.start * UNIT : extent.end * UNIT] for extent in extents]
