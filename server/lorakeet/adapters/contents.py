"""The tensors of one packed buffer: where each goes, and bringing them there."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.tensors import Saved
from lorakeet.common.errors import AdapterError
from lorakeet.kernels.packed import UNIT, Place, units

_WINDOW_UNITS = (2 << 20) // UNIT
"""Tensors are read and checked this much at a time, while they are in the processor's cache."""
_INFINITY = {torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float32: 0x7F800000}


class _Piece(NamedTuple):
    saved: Saved
    place: Place
    size: int


class Contents:
    def __init__(self) -> None:
        self.units = 0
        self._pieces: dict[Saved, _Piece] = {}

    def put(self, saved: Saved, dtype: torch.dtype) -> Place:
        """A tensor that is put twice lies there once."""
        if saved not in self._pieces:
            size = prod(saved.shape) * dtype.itemsize
            self._pieces[saved] = _Piece(saved, Place(self.units, saved.shape, dtype), size)
            self.units += units(size)
        return self._pieces[saved].place

    def write(self, rooms: list[Tensor], threads: int) -> None:
        """Fills stretches of bytes that together have the packed size."""
        pieces = (piece for piece in self._pieces.values() if piece.size)
        groups = groupby(pieces, lambda piece: (piece.place.offset // _WINDOW_UNITS, piece.place.dtype))
        windows = [list(group) for _, group in groups]
        with ThreadPoolExecutor(threads, "fill", compute_alone) as lanes:
            list(lanes.map(lambda window: _fill(rooms, window), windows))


def compute_alone() -> None:
    """Each thread that calls torch would otherwise start a whole pool of its own."""
    torch.get_num_threads()  # A thread's first call sets its count from the process's.
    torch.set_num_threads(1)


def _fill(rooms: list[Tensor], pieces: list[_Piece]) -> None:
    first, last = pieces[0].place, pieces[-1]
    with _window(rooms, first.offset * UNIT, (last.place.offset + units(last.size)) * UNIT) as window:
        data = window.numpy()
        for saved, place, size in pieces:
            start = (place.offset - first.offset) * UNIT
            if size % UNIT:
                data[start + size : start + units(size) * UNIT] = 0
            if saved.origin and saved.dtype == place.dtype:
                _read(saved, data[start : start + size].data)
            else:
                place.view(window, -first.offset).copy_(saved.values())
        if not _finite(window.view(first.dtype)):
            bad = next(
                piece.saved for piece in pieces if not _finite(piece.place.view(window, -first.offset))
            )
            if bad.values().isfinite().all():
                raise AdapterError(f"{bad.name} has values too large for {first.dtype}. Serve in bfloat16")
            raise AdapterError(f"{bad.name} holds NaN or infinity. Did the training diverge?")


def _read(saved: Saved, into: memoryview) -> None:
    """Faster than copying from the mapped file, which faults on its pages."""
    assert saved.origin
    path, offset = saved.origin
    with path.open("rb", buffering=0) as file:
        while into:
            if not (count := os.preadv(file.fileno(), [into], offset)):
                raise AdapterError(f"{path.name} is cut short")
            into, offset = into[count:], offset + count


def _finite(values: Tensor) -> bool:
    """As integers, infinity and NaN are the largest of either sign. Two maxima are the quickest test."""
    if values.dtype not in _INFINITY:
        return True
    size, data = values.element_size(), values.view(torch.uint8).numpy()
    infinity, sign = _INFINITY[values.dtype], 1 << (8 * size - 1)
    return bool(data.view(f"i{size}").max() < infinity and np.max(data.view(f"u{size}")) < sign + infinity)


@contextmanager
def _window(rooms: list[Tensor], start: int, end: int) -> Iterator[Tensor]:
    """The packed bytes from `start` to `end`: in place, or in a copy where they span two stretches."""
    parts = []
    for room in rooms:
        if start < len(room) and end > 0:
            parts.append(room[max(start, 0) : end])
        start, end = start - len(room), end - len(room)
    if len(parts) == 1:
        yield parts[0]
        return
    yield (joined := torch.empty(end - start, dtype=torch.uint8))
    for part, values in zip(parts, joined.split([len(part) for part in parts]), strict=True):
        part.copy_(values)
