"""Assigns tensors their offsets in a packed buffer, and copies them there.

Each call that releases and retakes the GIL can delay the engine's step loop. So the work is done in few,
large calls: tensors that are adjacent both in the file and in the buffer are read as one.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import groupby
from math import prod

import msgspec
import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.tensors import LazyTensor
from lorakeet.adapters.threads import init_loader_thread
from lorakeet.common.errors import AdapterError
from lorakeet.kernels.packed import UNIT, TensorRef, units
from lorakeet.models.tensor_file import TensorFile, TensorFileError

MAX_THREADS = 4
"""More threads would only contend for the GIL."""
_WINDOW_BYTES = 4 << 20
"""Tensors are read and checked this much at a time, so that the check finds them in the CPU cache."""
_INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F800000}


class _PlacedTensor(msgspec.Struct):
    tensor: LazyTensor
    ref: TensorRef
    size: int
    """The bytes of its values."""
    end: int
    """The unit after it. Zeros fill the room between its values and there."""


class _Span(msgspec.Struct):
    """One contiguous read: where it starts in a file, and the byte range of a window that it fills."""

    file: TensorFile
    offset: int
    dtype: torch.dtype
    start: int
    end: int


class BufferWriter:
    def __init__(self) -> None:
        self.units = 0
        self._placed: dict[LazyTensor, _PlacedTensor] = {}

    def add(self, tensor: LazyTensor, dtype: torch.dtype, padded_rows: int | None = None) -> TensorRef:
        """Reserves room for a tensor. Adding the same one again returns the same reference."""
        if (placed := self._placed.get(tensor)) is None:
            size = padded_size = prod(shape := tensor.shape) * dtype.itemsize
            if padded_rows is not None:
                padded_size = prod(shape := (padded_rows, *shape[1:])) * dtype.itemsize
            ref = TensorRef(self.units, shape, dtype)
            self.units += units(padded_size)
            placed = self._placed[tensor] = _PlacedTensor(tensor, ref, size, self.units)
        return placed.ref

    def write(self, buffers: list[Tensor], threads: int) -> None:
        """Writes the packed bytes across `buffers`, whose sizes add up to the packed size."""
        threads = min(threads, MAX_THREADS)
        items = (item for item in self._placed.values() if item.end > item.ref.offset)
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


_WORKERS = ThreadPoolExecutor(MAX_THREADS - 1, "fill", init_loader_thread)


def _fill(buffers: list[Tensor], items: list[_PlacedTensor], scratch: Tensor) -> None:
    first, last = items[0].ref, items[-1]
    with _window(buffers, first.offset * UNIT, last.end * UNIT) as window:
        values = window.view(first.dtype)
        spans: list[_Span] = []
        for item in items:
            tensor, ref, size = item.tensor, item.ref, item.size
            start, stop = (ref.offset - first.offset) * UNIT, (item.end - first.offset) * UNIT
            if start + size < stop:
                window.numpy()[start + size : stop] = 0
            if not tensor.location or tensor.location[1].strides:
                first_value = start // ref.dtype.itemsize
                values[first_value : first_value + prod(tensor.shape)].view(tensor.shape).copy_(tensor.load())
                continue
            file, stored = tensor.location
            span = _Span(file, stored.offset, stored.dtype, start, start + size)
            if spans and _is_adjacent(span, spans[-1], first.dtype):
                spans[-1].end = span.end
            else:
                spans.append(span)
        for span in spans:
            _read(span, window[span.start : span.end].view(first.dtype), scratch)
        if not _all_finite(values):
            bad = next(item.tensor for item in items if not _all_finite(item.ref.view(window, -first.offset)))
            if bad.load().isfinite().all():
                raise AdapterError(f"{bad.name} has values too large for {first.dtype}. Serve in bfloat16")
            raise AdapterError(f"{bad.name} holds NaN or infinity")


def _is_adjacent(span: _Span, before: _Span, packed: torch.dtype) -> bool:
    numel = (before.end - before.start) // packed.itemsize
    follows_in_file = (
        span.file is before.file and span.offset == before.offset + numel * before.dtype.itemsize
    )
    return follows_in_file and span.dtype == before.dtype and span.start == before.end


def _read(span: _Span, into: Tensor, scratch: Tensor) -> None:
    """Reads straight into the buffer, or through `scratch` if the dtype must be converted."""
    try:
        if span.dtype == into.dtype:
            span.file.read_into(span.offset, into.view(torch.uint8).numpy().data)
            return
        for index, part in enumerate(into.split(len(scratch) // span.dtype.itemsize)):
            raw = scratch[: len(part) * span.dtype.itemsize]
            span.file.read_into(span.offset + index * len(scratch), raw.numpy().data)
            part.copy_(raw.view(span.dtype))
    except TensorFileError as error:
        raise AdapterError(str(error)) from error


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
