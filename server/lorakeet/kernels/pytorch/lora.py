"""Adapters as two small products for each run of rows that share one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear
from lorakeet.kernels.batch import NO_ADAPTER, Batch
from lorakeet.kernels.packed import ENTRY, RANK_ALIGN, UNIT, TensorRef, units


class RowAdapters:
    def __init__(self, batch: Batch, pool: Tensor, dtype: torch.dtype, modules: int) -> None:
        self._pool = pool
        self._values = pool.view(dtype)
        self._runs = [
            (slice(first, first + count), address)
            for first, count, address, _ in zip(*(column.tolist() for column in batch.runs()), strict=True)
            if address != NO_ADAPTER
        ]
        self._tables = {
            address: pool[address * UNIT :][: modules * ENTRY.itemsize].numpy(force=True).view(ENTRY)
            for _, address in self._runs
        }

    def add(self, x: Tensor, linear: Linear, out: Tensor) -> None:
        for rows, address in self._runs:
            self._add(x[rows], address, linear.module, linear.output_sizes, out[rows])

    def add_groups(self, x: Tensor, linear: Linear, groups: Groups, out: Tensor) -> None:
        """x and out have one row for each pair."""
        for rows, address in self._runs:
            modules = self._tables[address][linear.module :][: len(linear.weight) * len(linear.output_sizes)]
            if not modules["rank"].any():
                continue
            first = rows.start * groups.per_row
            own = groups.of_pair[first : rows.stop * groups.per_row]
            for group in own.unique().tolist():
                pairs = first + (own == group).nonzero()[:, 0]
                module = linear.module + group * len(linear.output_sizes)
                self._add(x[pairs], address, module, linear.output_sizes, changed := out[pairs])
                out[pairs] = changed

    def vectors(self, module: int, field: str, size: int) -> Iterator[tuple[slice, Tensor]]:
        """The rows whose adapters have a gain, or a shift, for this module; and those."""
        for rows, address in self._runs:
            if offset := int(self._tables[address][field][module]):
                yield rows, TensorRef(offset, (size,), torch.float32).view(self._pool, address)

    def _add(self, x: Tensor, address: int, module: int, widths: tuple[int, ...], out: Tensor) -> None:
        (count, inputs), column = x.shape, int(out.storage_offset())
        unit, view = UNIT // x.element_size(), self._values.as_strided
        entries = self._tables[address][module : module + len(widths)].tolist()
        for width, (a, b, rank, scale, _, _) in zip(widths, entries, strict=True):
            if rank:
                low = x.mm(view((inputs, rank), (1, inputs), (address + a) * unit))
                target = out.as_strided((count, width), out.stride(), column)
                bulk = rank // RANK_ALIGN * RANK_ALIGN
                if bulk:
                    right = view((bulk, width), (1, bulk), (address + b) * unit)
                    target.addmm_(low if bulk == rank else low[:, :bulk], right, alpha=scale)
                if bulk < rank:
                    rest = address + b + units(width * bulk * x.element_size())
                    right = view((rank - bulk, width), (width, 1), rest * unit)
                    target.addmm_(low[:, bulk:], right, alpha=scale)
            column += width
