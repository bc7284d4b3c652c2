"""Turns one rank's share of an adapter into the form of `kernels.packed`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.match import Adapter
from lorakeet.common.errors import AdapterError
from lorakeet.kernels.packed import ENTRY, GRAIN, UNIT, units
from lorakeet.models.layout import Layout

_STAGE_UNITS = (2 << 20) // UNIT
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
        self._dtype = dtype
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

    def write(self, put: Callable[[int, Tensor], None]) -> None:
        """Calls `put` with each stretch of the packed bytes, and the unit at which it starts."""
        put(0, torch.from_numpy(self._table.view(np.uint8)))
        longest = max(_STAGE_UNITS, *(piece.end - piece.start for piece in self._pieces))
        stage = torch.zeros(longest * UNIT, dtype=torch.uint8).view(self._dtype)
        waiting: list[_Piece] = []
        for piece in self._pieces:
            if waiting and piece.end - waiting[0].start > longest:
                put(waiting[0].start, self._convert(waiting, stage))
                waiting = []
            waiting.append(piece)
        put(waiting[0].start, self._convert(waiting, stage))

    def _convert(self, pieces: list[_Piece], stage: Tensor) -> Tensor:
        unit, origin = UNIT // self._dtype.itemsize, pieces[0].start
        for piece in pieces:
            shape = piece.values.shape
            stage.as_strided(shape, (shape[1], 1), (piece.start - origin) * unit).copy_(piece.values)
        used = stage[: (pieces[-1].end - origin) * unit]
        if not _finite(used):
            bad = next(piece for piece in pieces if not _finite(piece.values.to(self._dtype)))
            if _finite(bad.values.float()):
                raise AdapterError(f"{bad.name} has values too large for {self._dtype}. Serve in bfloat16")
            raise AdapterError(f"{bad.name} holds NaN or infinity. Did the training diverge?")
        return used.view(torch.uint8)


def _finite(values: Tensor) -> bool:
    """The extremes carry any NaN, and take a fraction of the time of testing each value."""
    return all(extreme.isfinite() for extreme in values.aminmax())
