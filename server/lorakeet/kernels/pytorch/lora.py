"""LoRA as two small matmuls for each segment of rows that share an adapter."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear
from lorakeet.kernels.batch import NO_ADAPTER, Batch
from lorakeet.kernels.packed import ENTRY, RANK_ALIGN, UNIT, TensorRef, units


class BatchAdapters:
    def __init__(self, batch: Batch, pool: Tensor, dtype: torch.dtype, num_modules: int) -> None:
        self._pool = pool
        self._elements = pool.view(dtype)
        self._segments = [
            (slice(first, first + count), address)
            for first, count, address, _ in zip(*(column.tolist() for column in batch.segments), strict=True)
            if address != NO_ADAPTER
        ]
        self._tables = {
            address: pool[address * UNIT :][: num_modules * ENTRY.itemsize].numpy(force=True).view(ENTRY)
            for _, address in self._segments
        }

    def add(self, x: Tensor, linear: Linear, out: Tensor) -> None:
        for rows, address in self._segments:
            self._add(x[rows], address, linear.module, linear.output_sizes, out[rows])

    def add_grouped(self, x: Tensor, linear: Linear, groups: Groups, out: Tensor) -> None:
        """x and out have one row for each pair."""
        modules_per_group = len(linear.output_sizes)
        for rows, address in self._segments:
            entries = self._tables[address][linear.module :][: len(linear.weight) * modules_per_group]
            if not entries["rank"].any():
                continue
            first_pair = rows.start * groups.per_row
            group_ids = groups.group_ids[first_pair : rows.stop * groups.per_row]
            for group in group_ids.unique().tolist():
                pairs = first_pair + (group_ids == group).nonzero()[:, 0]
                module = linear.module + group * modules_per_group
                self._add(x[pairs], address, module, linear.output_sizes, changed := out[pairs])
                out[pairs] = changed

    def vectors(self, module: int, field: str, size: int) -> Iterator[tuple[slice, Tensor]]:
        """For each segment whose adapter has this `field` ("gain" or "shift"): its rows, and the vector."""
        for rows, address in self._segments:
            if offset := int(self._tables[address][field][module]):
                yield rows, TensorRef(offset, (size,), torch.float32).view(self._pool, address)

    def _add(self, x: Tensor, address: int, module: int, output_sizes: tuple[int, ...], out: Tensor) -> None:
        # Each view is made by one as_strided call: in decode, the calls cost more than the matmuls.
        (num_rows, in_features), column = x.shape, int(out.storage_offset())
        unit, view = UNIT // x.element_size(), self._elements.as_strided
        entries = self._tables[address][module : module + len(output_sizes)].tolist()
        for size, (a, b, rank, scale, _, _) in zip(output_sizes, entries, strict=True):
            if rank:
                shrunk = x.mm(view((in_features, rank), (1, in_features), (address + a) * unit))
                target = out.as_strided((num_rows, size), out.stride(), column)
                aligned = rank // RANK_ALIGN * RANK_ALIGN
                if aligned:
                    lora_b = view((aligned, size), (1, aligned), (address + b) * unit)
                    target.addmm_(shrunk if aligned == rank else shrunk[:, :aligned], lora_b, alpha=scale)
                if aligned < rank:
                    remainder = address + b + units(size * aligned * x.element_size())
                    lora_b = view((rank - aligned, size), (size, 1), remainder * unit)
                    target.addmm_(shrunk[:, aligned:], lora_b, alpha=scale)
            column += size
