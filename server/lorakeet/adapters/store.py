"""One rank's host and device memory for adapters.

`AdapterCache` decides what goes where. This moves the bytes, in threads beside the engine's step loop.
"""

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
from lorakeet.adapters.threads import init_loader_thread
from lorakeet.common.errors import AdapterError
from lorakeet.kernels.packed import UNIT
from lorakeet.models.layout import Layout

logger = logging.getLogger(__name__)

_COMPACTION_CHUNK_BYTES = 64 << 20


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
        """The last adapter inspected, which is usually the next to be packed. Packer thread only."""
        torch.get_num_threads()  # Fixes this thread's count, before the others set theirs.
        self._packer = ThreadPoolExecutor(1, "pack", self._init_thread)
        self._uploader = ThreadPoolExecutor(1, "upload", self._init_thread)
        self._stream = torch.cuda.Stream(pool.device) if pool.is_cuda else None
        if pool.is_cuda:
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.pinned = (pinner := ThreadPoolExecutor(1, "pin", self._set_device)).submit(self._pin)
        """Pinning gigabytes takes seconds, so it goes on while the model loads."""
        pinner.shutdown(wait=False)

    def _set_device(self) -> None:
        """A new thread's current device is GPU 0, where its first CUDA call would create a context."""
        if self._pool.is_cuda:
            torch.cuda.set_device(self._pool.device)

    def _init_thread(self) -> None:
        init_loader_thread()
        self._set_device()

    def _pin(self) -> None:
        if self._stream:
            # torch's own pinned allocator would round the budget up to a power of two.
            self._host[:: mmap.PAGESIZE].zero_()
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), len(self._host), 0)
            )

    def inspect(self, folder: str) -> Future[AdapterMetadata]:
        """Validates the config, and the tensors' names and shapes. `pack` checks their values."""

        def run() -> AdapterMetadata:
            self._inspected.clear()
            metadata = self._packer_for(folder).metadata
            for warning in metadata.warnings if self._layout.tp_rank == 0 else ():
                logger.warning("Adapter %s: %s", Path(folder).name, warning)
            return metadata

        return self._packer.submit(run)

    def squared_norms(self, folder: str) -> Future[SquaredNorms]:
        return self._packer.submit(lambda: self._packer_for(folder).local_squared_norms())

    def pack(
        self, folder: str, extents: list[Extent], squared_norms: SquaredNorms | None = None
    ) -> Future[None]:
        threads = torch.get_num_threads()

        def run() -> None:
            packer = self._packer_for(folder)
            self._inspected.clear()
            if packer.metadata.units != sum(extent.size for extent in extents):
                raise AdapterError("its files were modified after the server first read them")
            packer.write(self._host_buffers(extents), threads, squared_norms)

        return self._packer.submit(run)

    def upload(self, extents: list[Extent], target: Extent) -> Future[None]:
        # An in-flight step may still read the adapter that was evicted from `target`.
        steps_done = torch.cuda.current_stream().record_event() if self._stream else None
        destination = self._pool[target.start * UNIT : target.end * UNIT]

        def copy() -> None:
            sources = self._host_buffers(extents)
            for to, source in zip(
                destination.split([len(source) for source in sources]), sources, strict=True
            ):
                to.copy_(source, non_blocking=True)

        def copy_on_stream() -> None:
            assert self._stream and steps_done
            with torch.cuda.stream(self._stream):
                self._stream.wait_event(steps_done)
                copy()
                self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

        return self._uploader.submit(copy_on_stream if self._stream else copy)

    def compact(self, moves: list[Move]) -> None:
        """Runs on the engine's stream. Source and target may overlap, so each chunk is cloned first."""
        for source, target, size in moves:
            old, new = (self._pool[start * UNIT : (start + size) * UNIT] for start in (source, target))
            for to, chunk in zip(
                new.split(_COMPACTION_CHUNK_BYTES), old.split(_COMPACTION_CHUNK_BYTES), strict=True
            ):
                to.copy_(chunk.clone())

    def close(self) -> None:
        self._packer.shutdown(cancel_futures=True)
        self._uploader.shutdown()
        if self._stream and not self.pinned.exception():
            torch.cuda.cudart().cudaHostUnregister(self._host.data_ptr())

    def _packer_for(self, folder: str) -> AdapterPacker:
        if folder not in self._inspected:
            adapter = read_adapter(Path(folder), self._layout, self._base_name)
            self._inspected = {folder: AdapterPacker(adapter, self._layout, self._dtype, self.base)}
        return self._inspected[folder]

    def _host_buffers(self, extents: list[Extent]) -> list[Tensor]:
        return [self._host[extent.start * UNIT : extent.end * UNIT] for extent in extents]
