"""LoRA as two small products for each run of rows that share an adapter."""

import torch
from torch import Tensor

from lorakeet.kernels.backend import Linear
from lorakeet.kernels.batch import NO_ADAPTER, Batch
from lorakeet.kernels.packed import ENTRY, GRAIN, UNIT, units


class GroupedLora:
    def __init__(self, batch: Batch, pool: Tensor, dtype: torch.dtype) -> None:
        self._pool = pool
        self._values = pool.view(dtype)
        self._runs = [
            (first, count, address)
            for first, count, address, _ in zip(*(column.tolist() for column in batch.runs()), strict=True)
            if address != NO_ADAPTER
        ]

    def add(self, x: Tensor, linear: Linear, out: Tensor) -> None:
        inputs, stride = x.shape[1], out.shape[1]
        unit = UNIT // x.element_size()
        view = self._values.as_strided
        for first, count, address in self._runs:
            rows, column = x[first : first + count], out.storage_offset() + first * stride
            for width, (a, b, rank, scale) in zip(linear.widths, self._entries(address, linear), strict=True):
                if rank:
                    low = rows.mm(view((inputs, rank), (1, inputs), (address + a) * unit))
                    target = out.as_strided((count, width), (stride, 1), column)
                    bulk = rank // GRAIN * GRAIN
                    if bulk:
                        right = view((bulk, width), (1, bulk), (address + b) * unit)
                        target.addmm_(low if bulk == rank else low[:, :bulk], right, alpha=scale)
                    if bulk < rank:
                        rest = address + b + units(width * bulk * x.element_size())
                        right = view((rank - bulk, width), (width, 1), rest * unit)
                        target.addmm_(low[:, bulk:], right, alpha=scale)
                column += width

    def _entries(self, address: int, linear: Linear) -> list[tuple[int, int, int, float]]:
        start = address * UNIT + linear.module * ENTRY.itemsize
        entries = self._pool[start : start + len(linear.widths) * ENTRY.itemsize]
        return list(entries.numpy(force=True).view(ENTRY).tolist())
