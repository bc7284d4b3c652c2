"""Packs one tensor-parallel rank's shard of an adapter into the format of `kernels.packed`."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lorakeet.adapters.base import BaseModelView
from lorakeet.adapters.match import Adapter
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.adapters.pack_embeddings import pack_vocabulary
from lorakeet.adapters.tensors import LazyTensor, LoadCache
from lorakeet.adapters.writer import BufferWriter
from lorakeet.kernels.packed import ENTRY, RANK_ALIGN
from lorakeet.models.layout import Layout
from lorakeet.models.shards import NormEntry, Shard, Stack


class AdapterPacker:
    """Plans where each tensor goes in the packed buffer; `write` then fills it.

    With `base=None` an adapter can be sized and checked, but not served: DoRA needs the base's weights.
    """

    def __init__(
        self, adapter: Adapter, layout: Layout, dtype: torch.dtype, base: BaseModelView | None
    ) -> None:
        self._adapter, self._layout, self._dtype, self._base = adapter, layout, dtype, base
        self._table = np.zeros(layout.entries, ENTRY)
        self._writer, self._loads = BufferWriter(), LoadCache()
        table = torch.from_numpy(self._table.view(np.uint8))
        self._writer.add(LazyTensor("the table", (len(table),), torch.uint8, lambda: table), torch.uint8)
        self._lora_a_offsets: dict[tuple[LazyTensor, range], int] = {}
        self._row_parallel_dora: list[Stack] = []
        self._squared_norms: SquaredNorms = {}
        linear_rank = 0
        for stack, index in layout.parts_by_name:
            rank = self._add_lora(stack, index)
            linear_rank = linear_rank if stack.groups else max(linear_rank, rank)
        if adapter.config.use_dora or adapter.config.lora_bias or adapter.biases:
            for stack in layout.stacks.values():
                self._add_dora_and_bias(stack)
        for norm in layout.norms.values() if adapter.norms else ():
            self._add_norm(norm)
        vocabulary = None
        if adapter.vocabulary:
            vocabulary = pack_vocabulary(adapter.vocabulary, layout, dtype, self._writer, base)
        vocab_layers = (vocabulary.embedding, vocabulary.head) if vocabulary else ()
        vocab_ranks = [min(layer.a.shape) for layer in vocab_layers if layer.a]
        self.metadata = AdapterMetadata(
            units=self._writer.units,
            rank=max([int(self._table["rank"].max()), *vocab_ranks]),
            linear_rank=linear_rank,
            has_dora_bias_or_norm=bool(self._table["gain"].any() or self._table["shift"].any()),
            needs_norm_reduction=bool(self._row_parallel_dora),
            vocabulary=vocabulary,
            warnings=adapter.warnings,
        )

    def local_squared_norms(self) -> SquaredNorms:
        """This rank's partial DoRA norms of row-parallel layers. `write` needs their sum over all ranks."""
        assert self._base
        return {
            stack.entry: self._base.squared_row_norms(stack, self._adapter.modules).numpy()
            for stack in self._row_parallel_dora
        }

    def write(self, buffers: list[Tensor], threads: int, squared_norms: SquaredNorms | None = None) -> None:
        self._squared_norms.update(squared_norms or {})
        self._writer.write(buffers, threads)

    def _add_lora(self, stack: Stack, index: int) -> int:
        """Adds A and B of one part of a stack. Returns the LoRA rank, or 0 if the module is not adapted."""
        part = stack.parts[index]
        if part.unfused and part.unfused.module in self._adapter.modules:
            part = part.unfused
        if (lora := self._adapter.modules.get(part.module)) is None:
            return 0
        all_ranks = range(lora.rank)
        lora_a, lora_b = lora.lora_a.slice(all_ranks, part.columns), lora.lora_b.slice(part.rows, all_ranks)
        # The parts of a fused module (qkv_proj), and the heads of MLA's kv_b_proj, share one copy of A.
        if stack.transposed:
            key = lora.lora_a, range(0)
            if key not in self._lora_a_offsets:
                self._lora_a_offsets[key] = self._add_b(lora_a.transposed())
            offsets = self._add(lora_b.transposed()), self._lora_a_offsets[key]
        else:
            if (key := (lora.lora_a, part.columns)) not in self._lora_a_offsets:
                self._lora_a_offsets[key] = self._add(lora_a)
            offsets = self._lora_a_offsets[key], self._add_b(lora_b)
        self._table[stack.entry + index] = *offsets, lora.rank, lora.scaling, 0, 0
        return lora.rank

    def _add(self, tensor: LazyTensor) -> int:
        return self._writer.add(tensor, self._dtype).offset

    def _add_b(self, lora_b: LazyTensor) -> int:
        """Columns past the last multiple of RANK_ALIGN follow the others, transposed."""
        rows, rank = range(lora_b.shape[0]), lora_b.shape[1]
        if (aligned := rank // RANK_ALIGN * RANK_ALIGN) == rank:
            return self._add(lora_b)
        lora_b = self._loads.cached(lora_b)
        offset = self._add(lora_b.slice(rows, range(aligned)))
        self._add(lora_b.slice(rows, range(aligned, rank)).transposed())
        return offset

    def _add_vector(self, entry: int, field: str, name: str, size: int, load: Callable[[], Tensor]) -> None:
        ref = self._writer.add(LazyTensor(name, (size,), torch.float32, load), torch.float32)
        self._table[field][entry] = ref.offset

    def _add_dora_and_bias(self, stack: Stack) -> None:
        """Folds DoRA, `lora_bias` and trained biases into two vectors, for gain * output + shift.

        The output includes the base's bias. PEFT computes
        gain * (output - base's bias + scaling * B's bias) + the trained bias, or else the base's.
        """
        # The closures below must not refer to `self`: that cycle would keep the adapter until the next GC.
        modules, biases, base = self._adapter.modules, self._adapter.biases, self._base
        reduced_norms, parts = self._squared_norms, stack.parts
        loras = [modules[part.module] for part in parts if part.module in modules]
        magnitude, lora_bias = (loras[0].magnitude, loras[0].bias) if loras else (None, None)
        trained_bias = next((biases[part.module] for part in parts if part.module in biases), None)
        heights = [len(part.rows) for part in parts]

        def magnitude_of(part: Shard) -> Tensor:
            saved = part.module in modules and modules[part.module].magnitude
            return saved.rows(part.rows).load().float() if saved else torch.ones(len(part.rows))

        @cache
        def gain() -> Tensor:
            magnitudes = torch.cat([magnitude_of(part) for part in parts])
            if not (base and magnitude):
                return magnitudes
            if parts[0].splits_inputs:
                return magnitudes * torch.from_numpy(reduced_norms[stack.entry]).rsqrt()
            return magnitudes * base.squared_row_norms(stack, modules).rsqrt()

        def shift_of(part: Shard, part_gain: Tensor, base_bias: Tensor) -> Tensor:
            if part.columns.start > 0:  # In a row-parallel layer only the first rank adds biases.
                return torch.zeros(len(part.rows))
            trained, lora = biases.get(part.module), modules.get(part.module)
            total = (trained.rows(part.rows).load().float() if trained else base_bias) - part_gain * base_bias
            if lora and lora.bias:
                total += part_gain * lora.scaling * lora.bias.rows(part.rows).load().float()
            return total

        def shift() -> Tensor:
            base_bias = base.bias(stack) if base else None
            base_biases = (torch.zeros(sum(heights)) if base_bias is None else base_bias).split(heights)
            return torch.cat(list(map(shift_of, parts, gain().split(heights), base_biases)))

        if magnitude:
            self._add_vector(stack.entry, "gain", magnitude.name, sum(heights), gain)
            if parts[0].splits_inputs:
                self._row_parallel_dora.append(stack)
        # A bias on MLA's keys (the transposed stack) adds a constant to a query's scores: softmax ignores it.
        source = trained_bias or lora_bias or (any(part.bias for part in parts) and magnitude)
        if source and not stack.transposed:
            self._add_vector(stack.entry, "shift", source.name, sum(heights), shift)

    def _add_norm(self, norm: NormEntry) -> None:
        if weight := self._adapter.norms.get(f"{norm.module}.weight"):
            own = weight.rows(norm.shard)
            self._add_vector(
                norm.entry, "gain", own.name, len(norm.shard), lambda: own.load().float() + norm.offset
            )
        if bias := self._adapter.norms.get(f"{norm.module}.bias"):
            self._add_vector(norm.entry, "shift", bias.name, norm.size, bias.load)
