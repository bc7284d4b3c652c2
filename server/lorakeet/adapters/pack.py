"""Turns one rank's share of an adapter into the form of `kernels.packed`."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.base import BaseModelView
from lorakeet.adapters.match import Adapter
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.adapters.pack_tables import pack_vocabulary
from lorakeet.adapters.tensors import LazyTensor
from lorakeet.adapters.writer import BufferWriter
from lorakeet.kernels.packed import ENTRY, RANK_ALIGN
from lorakeet.models.layout import Layout, NormEntry, Shard, Stack
from lorakeet.models.weights import cut


class AdapterPacker:
    """Where each tensor goes. With no base, it can be measured and checked, but lacks DoRA's true gains."""

    def __init__(
        self, adapter: Adapter, layout: Layout, dtype: torch.dtype, base: BaseModelView | None
    ) -> None:
        self._adapter, self._layout, self._dtype, self._base = adapter, layout, dtype, base
        self._table = np.zeros(layout.entries, ENTRY)
        self._writer = BufferWriter()
        table = torch.from_numpy(self._table.view(np.uint8))
        self._writer.put(LazyTensor("the table", (len(table),), torch.uint8, lambda: table), torch.uint8)
        self._shares: dict[tuple[LazyTensor, range], int] = {}
        self._summed: list[Stack] = []
        self._squared_norms: SquaredNorms = {}
        rank = 0
        for stack, place in layout.parts_by_name:
            own = self._put_factors(stack, place)
            rank = rank if stack.groups else max(rank, own)
        if adapter.config.use_dora or adapter.config.lora_bias:
            for stack in layout.stacks.values():
                self._put_vectors(stack)
        for norm in layout.norms.values() if adapter.norms else ():
            self._put_norm(norm)
        vocabulary = None
        if adapter.vocabulary:
            vocabulary = pack_vocabulary(adapter.vocabulary, layout, dtype, self._writer, base)
        ends = [table.a.shape for table in vocabulary[1:] if table.a] if vocabulary else []
        self.metadata = AdapterMetadata(
            units=self._writer.units,
            rank=max([int(self._table["rank"].max()), *map(min, ends)]),
            linear_rank=rank,
            has_dora_bias_or_norm=bool(self._table["gain"].any() or self._table["shift"].any()),
            needs_norm_reduction=bool(self._summed),
            vocabulary=vocabulary,
        )

    def local_squared_norms(self) -> SquaredNorms:
        """To be summed over the ranks."""
        assert self._base
        return {
            stack.entry: self._base.squared_row_norms(stack, self._adapter.modules).numpy()
            for stack in self._summed
        }

    def write(self, buffers: list[Tensor], threads: int, squared_norms: SquaredNorms | None = None) -> None:
        self._squared_norms = squared_norms or {}
        self._writer.write(buffers, threads)

    def _put_factors(self, stack: Stack, place: int) -> int:
        part = stack.parts[place]
        if (factors := self._adapter.modules.get(part.module)) is None:
            return 0
        ranks = range(factors.rank)
        a, b = factors.a.cut(ranks, part.columns), factors.b.cut(part.rows, ranks)
        # Fused modules, and the heads of latent attention, share one A.
        if stack.transposed:
            key = factors.a, range(0)
            if key not in self._shares:
                self._shares[key] = self._put_b(a.transposed())
            offsets = self._put(b.transposed()), self._shares[key]
        else:
            if (key := (factors.a, part.columns)) not in self._shares:
                self._shares[key] = self._put(a)
            offsets = self._shares[key], self._put_b(b)
        self._table[stack.entry + place] = *offsets, factors.rank, factors.scale, 0, 0
        return factors.rank

    def _put(self, saved: LazyTensor) -> int:
        return self._writer.put(saved, self._dtype).offset

    def _put_b(self, b: LazyTensor) -> int:
        rows, rank = range(b.shape[0]), b.shape[1]
        bulk = rank // RANK_ALIGN * RANK_ALIGN
        offset = self._put(b.cut(rows, range(bulk)))
        if bulk < rank:
            self._put(b.cut(rows, range(bulk, rank)).transposed())
        return offset

    def _put_vector(self, entry: int, field: str, name: str, size: int, values: Callable[[], Tensor]) -> None:
        place = self._writer.put(LazyTensor(name, (size,), torch.float32, values), torch.float32)
        self._table[field][entry] = place.offset

    def _put_vectors(self, stack: Stack) -> None:
        """The product becomes gain * (product - bias + B's bias) + bias."""
        modules, base, parts = self._adapter.modules, self._base, stack.parts
        if not (adapted := [modules[part.module] for part in parts if part.module in modules]):
            return
        magnitude, own_bias, size = (
            adapted[0].magnitude,
            adapted[0].bias,
            sum(len(part.rows) for part in parts),
        )

        def magnitudes(part: Shard) -> Tensor:
            saved = part.module in modules and modules[part.module].magnitude
            return cut(saved.values(), part.rows).float() if saved else torch.ones(len(part.rows))

        def biases(part: Shard) -> Tensor:
            saved = part.module in modules and part.columns.start == 0 and modules[part.module].bias
            return (
                cut(saved.values(), part.rows).float() * modules[part.module].scale
                if saved
                else torch.zeros(len(part.rows))
            )

        @cache
        def gain() -> Tensor:
            lengths = torch.cat([magnitudes(part) for part in parts])
            if not (base and magnitude):
                return lengths
            if parts[0].splits_inputs:
                return lengths * torch.from_numpy(self._squared_norms[stack.entry]).rsqrt()
            return lengths * base.squared_row_norms(stack, modules).rsqrt()

        def shift() -> Tensor:
            bias = base.bias(stack) if base else None
            return gain() * torch.cat([biases(part) for part in parts]) + (
                0 if bias is None else (1 - gain()) * bias
            )

        if magnitude:
            self._put_vector(stack.entry, "gain", magnitude.name, size, gain)
            if parts[0].splits_inputs:
                self._summed.append(stack)
        # A bias on latent attention's keys adds the same to all of a query's scores, which changes nothing.
        if (cause := own_bias or (any(part.bias for part in parts) and magnitude)) and not stack.transposed:
            self._put_vector(stack.entry, "shift", cause.name, size, shift)

    def _put_norm(self, norm: NormEntry) -> None:
        if gain := self._adapter.norms.get(f"{norm.module}.weight"):
            offset = self._layout.spec.family.norm_offset
            self._put_vector(norm.entry, "gain", gain.name, norm.size, lambda: gain.values().float() + offset)
        if bias := self._adapter.norms.get(f"{norm.module}.bias"):
            self._put_vector(norm.entry, "shift", bias.name, norm.size, bias.values)
