"""Assigns tensors their offsets in a packed buffer, and copies them there.

Each call that releases and retakes the GIL can delay the engine's step loop. So the work is done in few,
large calls: tensors that are adjacent both in the file and in the buffer are read as one.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import groupby
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.tensors import LazyTensor
from lorakeet.common.errors import AdapterError
from lorakeet.kernels.packed import UNIT, TensorRef, units

MAX_THREADS = 4
"""More threads would only contend for the GIL."""
_WINDOW_BYTES = 4 << 20
"""Tensors are read and checked this much at a time, so that the check finds them in the CPU cache."""
_INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F800000}


class _PlacedTensor(NamedTuple):
    tensor: LazyTensor
    ref: TensorRef
    size: int


class _Span(NamedTuple):
    """One contiguous read: where it starts in a file, and the byte range of a window that it fills."""

    path: Path
    offset: int
    dtype: torch.dtype
    start: int
    end: int


class BufferWriter:
    def __init__(self) -> None:
        self.units = 0
        self._placed: dict[LazyTensor, _PlacedTensor] = {}

    def add(self, tensor: LazyTensor, dtype: torch.dtype) -> TensorRef:
        """Reserves room for a tensor. Adding the same one again returns the same reference."""
        if tensor not in self._placed:
            size = prod(tensor.shape) * dtype.itemsize
            self._placed[tensor] = _PlacedTensor(tensor, TensorRef(self.units, tensor.shape, dtype), size)
            self.units += units(size)
        return self._placed[tensor].ref

    def write(self, buffers: list[Tensor], threads: int) -> None:
        """Writes the packed bytes across `buffers`, whose sizes add up to the packed size."""
        threads = min(threads, MAX_THREADS)
        items = (item for item in self._placed.values() if item.size)
        groups = groupby(items, lambda item: (item.ref.offset * UNIT // _WINDOW_BYTES, item.ref.dtype))
        windows = [list(group) for _, group in groups]

        def fill(worker: int) -> None:
            scratch = torch.empty(_WINDOW_BYTES, dtype=torch.uint8)
            for window in windows[worker::threads]:
                _fill(buffers, window, scratch)

        others = [_WORKERS.submit(fill, worker) for worker in range(1, threads)]
        try:
            fill(0)
        finally:
            wait(others)  # After an error the memory is reused, so no thread may still write to it.
        for other in others:
            other.result()


def use_one_torch_thread() -> None:
    """Each thread that calls torch would otherwise start a whole pool of its own."""
    torch.get_num_threads()  # A thread's first call sets its count from the process's.
    torch.set_num_threads(1)


_WORKERS = ThreadPoolExecutor(MAX_THREADS - 1, "fill", use_one_torch_thread)


def _fill(buffers: list[Tensor], items: list[_PlacedTensor], scratch: Tensor) -> None:
    first, last = items[0].ref, items[-1]
    with _window(buffers, first.offset * UNIT, (last.ref.offset + units(last.size)) * UNIT) as window:
        spans: list[_Span] = []
        for tensor, ref, size in items:
            start = (ref.offset - first.offset) * UNIT
            if size % UNIT:
                window.numpy()[start + size : start + units(size) * UNIT] = 0
            if not tensor.location:
                ref.view(window, -first.offset).copy_(tensor.load())
                continue
            span = _Span(*tensor.location, tensor.dtype, start, start + size)
            if spans and _is_adjacent(span, spans[-1], first.dtype):
                span = spans.pop()._replace(end=span.end)
            spans.append(span)
        for span in spans:
            _read(span, window[span.start : span.end].view(first.dtype), scratch)
        if not _all_finite(window.view(first.dtype)):
            bad = next(item.tensor for item in items if not _all_finite(item.ref.view(window, -first.offset)))
            if bad.load().isfinite().all():
                raise AdapterError(f"{bad.name} has values too large for {first.dtype}. Serve in bfloat16")
            raise AdapterError(f"{bad.name} holds NaN or infinity. Did the training diverge?")


def _is_adjacent(span: _Span, before: _Span, packed: torch.dtype) -> bool:
    numel = (before.end - before.start) // packed.itemsize
    return span[:4] == (
        before.path,
        before.offset + numel * before.dtype.itemsize,
        before.dtype,
        before.end,
    )


def _read(span: _Span, into: Tensor, scratch: Tensor) -> None:
    """Faster than copying from the mapped file, which faults on its pages."""
    with span.path.open("rb") as file:
        file.seek(span.offset)
        for part in into.split(len(scratch) // span.dtype.itemsize):
            raw = part if span.dtype == part.dtype else scratch.view(span.dtype)[: len(part)]
            if file.readinto(raw.view(torch.uint8).numpy().data) != raw.nbytes:
                raise AdapterError(f"{span.path.name} is cut short")
            if raw is not part:
                part.copy_(raw)


def _all_finite(values: Tensor) -> bool:
    """Read as integers, infinity and NaN are the largest of each sign. Two maxima beat `isfinite`."""
    if values.dtype not in _INFINITY:
        return True
    size, data = values.element_size(), values.view(torch.uint8).numpy()
    infinity, sign = _INFINITY[values.dtype], 1 << (8 * size - 1)
    return bool(data.view(f"i{size}").max() < infinity and np.max(data.view(f"u{size}")) < sign + infinity)


@contextmanager
def _window(buffers: list[Tensor], start: int, end: int) -> Iterator[Tensor]:
    """The packed bytes from `start` to `end`: a view, or a copy if they span several buffers."""
    parts = []
    for buffer in buffers:
        if start < len(buffer) and end > 0:
            parts.append(buffer[max(start, 0) : end])
        start, end = start - len(buffer), end - len(buffer)
    if len(parts) == 1:
        yield parts[0]
        return
    yield (joined := torch.empty(end - start, dtype=torch.uint8))
    for part, values in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        part.copy_(values)
