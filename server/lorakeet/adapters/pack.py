"""Turns one rank's share of an adapter into the form of `kernels.packed`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.match import Adapter
from lorakeet.common.errors import AdapterError
from lorakeet.kernels.packed import ENTRY, GRAIN, UNIT, units
from lorakeet.models.layout import Layout

_CACHED_UNITS = (2 << 20) // UNIT
"""Tensors are converted and checked this much at a time, while they are in the processor's cache."""


@dataclass(frozen=True)
class _Piece:
    name: str
    values: Tensor
    start: int
    end: int


class Packing:
    """Where each tensor goes. Making one reads no values, and gives the same size on every rank."""

    def __init__(self, adapter: Adapter, layout: Layout, dtype: torch.dtype) -> None:
        self._dtype, self.rank = dtype, adapter.rank
        self._table = np.zeros(len(layout.parts), ENTRY)
        self._pieces: list[_Piece] = []
        self.units = units(self._table.nbytes)
        for index, part in enumerate(layout.parts):
            if factors := adapter.modules.get(part.module):
                a = self._place(f"{part.module}.lora_A", factors.a[:, part.columns])
                bulk = len(factors.a) // GRAIN * GRAIN
                b = self._place(f"{part.module}.lora_B", factors.b[part.rows, :bulk])
                if bulk < len(factors.a):
                    self._place(f"{part.module}.lora_B", factors.b[part.rows, bulk:].T)
                self._table[index] = a, b, len(factors.a), factors.scale
        if not np.isfinite(self._table["scale"]).all():
            raise AdapterError("lora_alpha is not a finite number")

    def _place(self, name: str, values: Tensor) -> int:
        start = self.units
        self.units += units(values.numel() * self._dtype.itemsize)
        if values.numel():
            self._pieces.append(_Piece(name, values, start, self.units))
        return start

    def write(self, rooms: list[Tensor]) -> None:
        """Fills stretches of bytes that together have the packed size."""
        with _window(rooms, 0, self._table.nbytes) as window:
            window.copy_(torch.from_numpy(self._table.view(np.uint8)))
        for _, group in groupby(self._pieces, lambda piece: piece.start // _CACHED_UNITS):
            pieces = list(group)
            with _window(rooms, pieces[0].start * UNIT, pieces[-1].end * UNIT) as window:
                self._convert(pieces, window.view(self._dtype))

    def _convert(self, pieces: list[_Piece], window: Tensor) -> None:
        unit = UNIT // self._dtype.itemsize
        origin = int(window.storage_offset()) - pieces[0].start * unit
        for piece in pieces:
            shape = piece.values.shape
            if shape.numel() % unit:
                window.as_strided((unit,), (1,), origin + (piece.end - 1) * unit).zero_()
            window.as_strided(shape, (shape[1], 1), origin + piece.start * unit).copy_(piece.values)
        if not _finite(window):
            bad = next(piece for piece in pieces if not _finite(piece.values.to(self._dtype)))
            if _finite(bad.values.float()):
                raise AdapterError(f"{bad.name} has values too large for {self._dtype}. Serve in bfloat16")
            raise AdapterError(f"{bad.name} holds NaN or infinity. Did the training diverge?")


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


def _finite(values: Tensor) -> bool:
    """The extremes carry any NaN, and take a fraction of the time of testing each value."""
    return all(math.isfinite(extreme) for extreme in values.aminmax())
