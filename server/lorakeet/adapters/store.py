"""One rank's adapter memory. `AdapterCache` decides what goes where; this moves the bytes, off the loop."""

import logging
import mmap
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from lorakeet.adapters.allocator import Extent, Move
from lorakeet.adapters.base import BaseModelView
from lorakeet.adapters.match import read_adapter
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.adapters.pack import AdapterPacker
from lorakeet.adapters.writer import use_one_torch_thread
from lorakeet.kernels.packed import UNIT
from lorakeet.models.layout import Layout

logger = logging.getLogger(__name__)

_SLIDE_BYTES = 64 << 20


class AdapterMemory:
    def __init__(
        self, layout: Layout, dtype: torch.dtype, pool: Tensor, host_bytes: int, base_name: str = ""
    ) -> None:
        self._base_name = base_name
        self._layout, self._dtype, self._pool = layout, dtype, pool
        self.base: BaseModelView | None = None
        """Set once the model is loaded."""
        memory = mmap.mmap(-1, host_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._host = torch.frombuffer(memory, dtype=torch.uint8)
        self._inspected: dict[str, AdapterPacker] = {}
        """The last one, which is usually the next to be packed. Only the packer's thread uses this."""
        torch.get_num_threads()  # Fixes this thread's count, before the others set theirs.
        self._packer = ThreadPoolExecutor(1, "pack", use_one_torch_thread)
        self._uploader = ThreadPoolExecutor(1, "upload", use_one_torch_thread)
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        if pool.is_cuda:
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.pinned = (pinner := ThreadPoolExecutor(1, "pin")).submit(self._pin)
        """Pinning gigabytes takes seconds, so it goes on while the model loads."""
        pinner.shutdown(wait=False)

    def _pin(self) -> None:
        if self._stream:
            # torch's own pinned allocator would round the budget up to a power of two.
            self._host[:: mmap.PAGESIZE].zero_()
            with torch.cuda.device(self._pool.device):
                torch.cuda.check_error(
                    torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), len(self._host), 0)
                )

    def inspect(self, folder: str) -> Future[AdapterMetadata]:
        """Checks all but the values."""

        def run() -> AdapterMetadata:
            self._inspected.clear()
            return self._packing(folder).metadata

        return self._packer.submit(run)

    def squared_norms(self, folder: str) -> Future[SquaredNorms]:
        return self._packer.submit(lambda: self._packing(folder).local_squared_norms())

    def pack(
        self, folder: str, extents: list[Extent], squared_norms: SquaredNorms | None = None
    ) -> Future[None]:
        threads = torch.get_num_threads()

        def run() -> None:
            packer = self._packing(folder)
            self._inspected.clear()
            packer.write(self._host_buffers(extents), threads, squared_norms)

        return self._packer.submit(run)

    def upload(self, extents: list[Extent], target: Extent) -> Future[None]:
        # A step that is under way may still read the adapter that lay there.
        earlier = torch.cuda.current_stream().record_event() if self._stream else None
        room = self._pool[target.start * UNIT : target.end * UNIT]

        def copy() -> None:
            sources = self._host_buffers(extents)
            for to, source in zip(room.split([len(source) for source in sources]), sources, strict=True):
                to.copy_(source, non_blocking=True)

        def copy_on_stream() -> None:
            assert self._stream and earlier
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(earlier)
                copy()
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

        return self._uploader.submit(copy_on_stream if self._stream else copy)

    def compact(self, moves: list[Move]) -> None:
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

    def _packing(self, folder: str) -> AdapterPacker:
        if folder not in self._inspected:
            adapter = read_adapter(Path(folder), self._layout)
            if self._layout.tp_rank == 0 and (base_warning := adapter.config.base_warning()):
                logger.warning("Adapter %s is served, but %s", Path(folder).name, base_warning)
            self._inspected = {folder: AdapterPacker(adapter, self._layout, self._dtype, self.base)}
        return self._inspected[folder]

    def _host_buffers(self, extents: list[Extent]) -> list[Tensor]:
        return [self._host[extent.start * UNIT : extent.end * UNIT] for extent in extents]
