"""Packs what an adapter does to the embedding and to the head."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.adapters.base import BaseModelView, squared_row_norms
from lorakeet.adapters.tables import Table, Vocabulary
from lorakeet.adapters.tensors import LazyTensor
from lorakeet.adapters.writer import BufferWriter
from lorakeet.kernels.packed import TableOverride, TensorRef, VocabOverride
from lorakeet.models.layout import EMBEDDING, HEAD, Layout

_BLOCK = 1024
"""Tables are large, so they are compared and measured this many rows at a time."""


def pack_vocabulary(
    vocabulary: Vocabulary,
    layout: Layout,
    dtype: torch.dtype,
    writer: BufferWriter,
    base: BaseModelView | None,
) -> VocabOverride:
    embedding, head = (
        _Packer(module, table, vocabulary.size, layout, dtype, writer, base)
        for module, table in ((EMBEDDING, vocabulary.embedding), (HEAD, vocabulary.head))
    )
    share = embedding.share()
    head_share = share if head.table.whole is embedding.table.whole else head.share()
    return VocabOverride(vocabulary.size, embedding.pack(share), head.pack(head_share))


@dataclass(frozen=True)
class _Packer:
    module: str
    table: Table
    size: int
    layout: Layout
    dtype: torch.dtype
    writer: BufferWriter
    base: BaseModelView | None

    def share(self) -> TensorRef | None:
        """PEFT saves a whole table beside any change to it, most often the base's own. That takes no room."""
        whole, layout = self.table.whole, self.layout
        if whole is None or self._is_the_bases(whole):
            return None
        held, shape = (
            range(self.size)[layout.vocab.start : layout.vocab.stop],
            (layout.vocab_shard_size, whole.shape[1]),
        )
        own = whole.cut(held, range(shape[1]))
        if own.shape != shape:
            own = own.changed(shape, lambda rows: functional.pad(rows, (0, 0, 0, shape[0] - len(rows))))
        return self.writer.put(own, self.dtype)

    def pack(self, share: TensorRef | None) -> TableOverride:
        table, put, spec = self.table, self.writer.put, self.layout.spec
        own = TableOverride(share)
        if tokens := sorted({*table.trained, *range(spec.vocab_size, self.size)}):
            ids, source = torch.tensor(tokens), table.trained_rows or table.whole
            assert source
            own = own._replace(
                tokens=put(LazyTensor(source.name, (len(ids),), ids.dtype, lambda: ids), ids.dtype),
                rows=put(source.changed((len(ids), spec.hidden_size), lambda _: self._rows(ids)), self.dtype),
            )
        if factors := table.factors:
            a = factors.a.transposed() if self.module == EMBEDDING else factors.a
            own = own._replace(a=put(a, self.dtype), b=put(factors.b, self.dtype), scale=factors.scale)
            if magnitude := factors.magnitude:
                own = own._replace(gain=put(magnitude.changed(magnitude.shape, self._gain), torch.float32))
        if bias := table.bias or (factors and factors.bias):
            own = own._replace(bias=put(bias.changed((self.size,), lambda _: self._bias()), self.dtype))
        return own

    def _bases(self) -> Tensor:
        assert self.base
        spec = self.layout.spec
        return self.base.weights.whole(
            f"{EMBEDDING if spec.tie_word_embeddings else self.module}.weight",
            (spec.vocab_size, spec.hidden_size),
        )

    def _is_the_bases(self, whole: LazyTensor) -> bool:
        if self.base is None:
            return False
        held = min(self.size, self.layout.spec.vocab_size)
        pairs = zip(whole.values()[:held].split(_BLOCK), self._bases()[:held].split(_BLOCK), strict=True)
        return all(torch.equal(own.to(self.dtype), bases.to(self.dtype)) for own, bases in pairs)

    def _rows(self, ids: Tensor) -> Tensor:
        table = self.table
        rows = (
            table.whole.values()[ids].float()
            if table.whole
            else torch.empty(len(ids), self.layout.spec.hidden_size)
        )
        if table.trained_rows:
            rows[torch.searchsorted(ids, torch.tensor(table.trained))] = table.trained_rows.values().float()
        return rows

    def _gain(self, magnitude: Tensor) -> Tensor:
        """The embedding is a linear module whose inputs are the tokens, so its lengths are of columns."""
        factors = self.table.factors
        if not (self.base and factors):
            return magnitude
        whole = self.table.whole.values() if self.table.whole else self._bases()[: self.size]
        a, b, blocks = factors.a.values(), factors.b.values(), whole.split(_BLOCK)
        if self.module == EMBEDDING:
            pairs = zip(blocks, a.split(_BLOCK, dim=1), strict=True)
            squared_norms = torch.stack(
                [squared_row_norms(rows.float().T, own, b, factors.scale) for rows, own in pairs]
            ).sum(0)
        else:
            pairs = zip(blocks, b.split(_BLOCK), strict=True)
            squared_norms = torch.cat(
                [squared_row_norms(rows.float(), a, own, factors.scale) for rows, own in pairs]
            )
        return magnitude.float() * squared_norms.rsqrt()

    def _bias(self) -> Tensor:
        table, spec = self.table, self.layout.spec
        bias = torch.zeros(self.size)
        if table.bias:
            bias += table.bias.values()
        elif self.base and "head" in spec.biased:
            bias += self.base.weights.whole(f"{HEAD}.bias", (spec.vocab_size,))[: self.size]
        if table.factors and table.factors.bias:
            bias += table.factors.scale * table.factors.bias.values().float()
        return bias
