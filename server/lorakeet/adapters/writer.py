"""The tensors of one packed buffer: where each goes, and bringing them there.

Every call that lets go of the interpreter's lock may make the step loop queue for it. So the work is done in
few, large calls: tensors that lie together in the file and in the buffer are read as one.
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
"""More would only queue for the interpreter's lock."""
_WINDOW_BYTES = 4 << 20
"""Tensors are read and checked this much at a time, while they are in the processor's cache."""
_INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F800000}


class _Piece(NamedTuple):
    saved: LazyTensor
    place: TensorRef
    size: int


class _Span(NamedTuple):
    """Numbers that lie together in a file, and the bytes of a window that they fill."""

    path: Path
    offset: int
    dtype: torch.dtype
    start: int
    end: int


class BufferWriter:
    def __init__(self) -> None:
        self.units = 0
        self._pieces: dict[LazyTensor, _Piece] = {}

    def put(self, saved: LazyTensor, dtype: torch.dtype) -> TensorRef:
        """A tensor that is put twice lies there once."""
        if saved not in self._pieces:
            size = prod(saved.shape) * dtype.itemsize
            self._pieces[saved] = _Piece(saved, TensorRef(self.units, saved.shape, dtype), size)
            self.units += units(size)
        return self._pieces[saved].place

    def write(self, buffers: list[Tensor], threads: int) -> None:
        """Fills stretches of bytes that together have the packed size."""
        threads = min(threads, MAX_THREADS)
        pieces = (piece for piece in self._pieces.values() if piece.size)
        groups = groupby(
            pieces, lambda piece: (piece.place.offset * UNIT // _WINDOW_BYTES, piece.place.dtype)
        )
        windows = [list(group) for _, group in groups]

        def fill(lane: int) -> None:
            scratch = torch.empty(_WINDOW_BYTES, dtype=torch.uint8)
            for window in windows[lane::threads]:
                _fill(buffers, window, scratch)

        others = [_LANES.submit(fill, lane) for lane in range(1, threads)]
        try:
            fill(0)
        finally:
            wait(others)  # After a fault, the memory goes to another adapter.
        for other in others:
            other.result()


def use_one_torch_thread() -> None:
    """Each thread that calls torch would otherwise start a whole pool of its own."""
    torch.get_num_threads()  # A thread's first call sets its count from the process's.
    torch.set_num_threads(1)


_LANES = ThreadPoolExecutor(MAX_THREADS - 1, "fill", use_one_torch_thread)


def _fill(buffers: list[Tensor], pieces: list[_Piece], scratch: Tensor) -> None:
    first, last = pieces[0].place, pieces[-1]
    with _window(buffers, first.offset * UNIT, (last.place.offset + units(last.size)) * UNIT) as window:
        spans: list[_Span] = []
        for saved, place, size in pieces:
            start = (place.offset - first.offset) * UNIT
            if size % UNIT:
                window.numpy()[start + size : start + units(size) * UNIT] = 0
            if not saved.origin:
                place.view(window, -first.offset).copy_(saved.values())
                continue
            span = _Span(*saved.origin, saved.dtype, start, start + size)
            if spans and _follows(span, spans[-1], first.dtype):
                span = spans.pop()._replace(end=span.end)
            spans.append(span)
        for span in spans:
            _read(span, window[span.start : span.end].view(first.dtype), scratch)
        if not _finite(window.view(first.dtype)):
            bad = next(
                piece.saved for piece in pieces if not _finite(piece.place.view(window, -first.offset))
            )
            if bad.values().isfinite().all():
                raise AdapterError(f"{bad.name} has values too large for {first.dtype}. Serve in bfloat16")
            raise AdapterError(f"{bad.name} holds NaN or infinity. Did the training diverge?")


def _follows(span: _Span, before: _Span, packed: torch.dtype) -> bool:
    numbers = (before.end - before.start) // packed.itemsize
    return span[:4] == (
        before.path,
        before.offset + numbers * before.dtype.itemsize,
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


def _finite(values: Tensor) -> bool:
    """As integers, infinity and NaN are the largest of either sign. Two maxima are the quickest test."""
    if values.dtype not in _INFINITY:
        return True
    size, data = values.element_size(), values.view(torch.uint8).numpy()
    infinity, sign = _INFINITY[values.dtype], 1 << (8 * size - 1)
    return bool(data.view(f"i{size}").max() < infinity and np.max(data.view(f"u{size}")) < sign + infinity)


@contextmanager
def _window(buffers: list[Tensor], start: int, end: int) -> Iterator[Tensor]:
    """The packed bytes from `start` to `end`: in place, or in a copy where they span two stretches."""
    parts = []
    for room in buffers:
        if start < len(room) and end > 0:
            parts.append(room[max(start, 0) : end])
        start, end = start - len(room), end - len(room)
    if len(parts) == 1:
        yield parts[0]
        return
    yield (joined := torch.empty(end - start, dtype=torch.uint8))
    for part, values in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        part.copy_(values)
