"""Packs an adapter's changes to the embedding and the LM head."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lorakeet.adapters.base import BaseModelView, squared_row_norms
from lorakeet.adapters.embeddings import VocabLayer, Vocabulary
from lorakeet.adapters.tensors import LazyTensor
from lorakeet.adapters.writer import BufferWriter
from lorakeet.kernels.packed import TableOverride, TensorRef, VocabOverride
from lorakeet.models.layout import EMBEDDING, HEAD, Layout

_CHUNK_ROWS = 256
"""These matrices take gigabytes, so they are read this many rows at a time."""


def pack_vocabulary(
    vocabulary: Vocabulary,
    layout: Layout,
    dtype: torch.dtype,
    writer: BufferWriter,
    base: BaseModelView | None,
) -> VocabOverride:
    embedding, head = (
        _VocabLayerPacker(module, layer, vocabulary.size, layout, dtype, writer, base)
        for module, layer in ((EMBEDDING, vocabulary.embedding), (HEAD, vocabulary.head))
    )
    shard = embedding.add_shard()
    if vocabulary.score:
        score = writer.add(vocabulary.score, dtype)
        return VocabOverride(vocabulary.size, embedding.pack(shard), TableOverride(), score)
    head_shard = shard if head.layer.weight is embedding.layer.weight else head.add_shard()
    return VocabOverride(vocabulary.size, embedding.pack(shard), head.pack(head_shard))


@dataclass(frozen=True)
class _VocabLayerPacker:
    module: str
    layer: VocabLayer
    vocab_size: int
    """The adapter's, with any added tokens."""
    layout: Layout
    dtype: torch.dtype
    writer: BufferWriter
    base: BaseModelView | None

    def add_shard(self) -> TensorRef | None:
        """Adds this rank's rows of the saved weight.

        PEFT saves the full weight whenever the layer is adapted. One that equals the base's is left out.
        """
        weight, layout = self.layer.weight, self.layout
        if weight is None or self._equals_base(weight):
            return None
        token_ids = range(self.vocab_size)[layout.vocab.start : layout.vocab.stop]
        return self.writer.add(weight.rows(token_ids), self.dtype, padded_rows=layout.vocab_shard_size)

    def pack(self, shard: TensorRef | None) -> TableOverride:
        layer, add, spec = self.layer, self.writer.add, self.layout.spec
        override = TableOverride(shard)
        if tokens := sorted({*layer.trainable_tokens, *range(spec.vocab_size, self.vocab_size)}):
            ids, source = torch.tensor(tokens), layer.trainable_rows or layer.weight
            assert source
            rows = LazyTensor(
                source.name, (len(ids), spec.hidden_size), source.dtype, lambda: self._rows(ids)
            )
            override = override._replace(
                tokens=add(LazyTensor(source.name, (len(ids),), ids.dtype, lambda: ids), ids.dtype),
                rows=add(rows, self.dtype),
            )
        if lora := layer.lora:
            lora_a = lora.lora_a.transposed() if self.module == EMBEDDING else lora.lora_a
            override = override._replace(
                a=add(lora_a, self.dtype), b=add(lora.lora_b, self.dtype), scale=lora.scaling
            )
            if magnitude := lora.magnitude:
                gain = magnitude.map(magnitude.shape, self._dora_gain)
                override = override._replace(gain=add(gain, torch.float32))
        if source := layer.bias or (lora.bias if lora else None):
            bias = LazyTensor(source.name, (self.vocab_size,), torch.float32, self._bias)
            override = override._replace(bias=add(bias, self.dtype))
        return override

    def _base_rows(self, rows: range) -> Tensor:
        assert self.base
        spec = self.layout.spec
        name = f"{EMBEDDING if spec.tie_word_embeddings else self.module}.weight"
        return self.base.read_rows(name, (spec.vocab_size, spec.hidden_size), rows)

    def _equals_base(self, weight: LazyTensor) -> bool:
        def as_bytes(rows: Tensor) -> NDArray[np.uint8]:
            """Comparing bytes with numpy is several times faster than `torch.equal`."""
            return rows.to(self.dtype).contiguous().view(torch.uint8).numpy()

        return self.base is not None and all(
            np.array_equal(as_bytes(weight.rows(rows).load()), as_bytes(self._base_rows(rows)))
            for rows in _chunks(min(self.vocab_size, self.layout.spec.vocab_size))
        )

    def _rows(self, ids: Tensor) -> Tensor:
        """The rows of the trainable tokens and of the added ones. `ids` is sorted, so the added come last."""
        layer, spec = self.layer, self.layout.spec
        rows = torch.empty(len(ids), spec.hidden_size)
        if layer.weight and (added := range(spec.vocab_size, self.vocab_size)):
            rows[-len(added) :] = layer.weight.rows(added).load()
        if layer.trainable_rows:
            trainable = torch.searchsorted(ids, torch.tensor(layer.trainable_tokens))
            rows[trainable] = layer.trainable_rows.load().float()
        return rows

    def _dora_gain(self, magnitude: Tensor) -> Tensor:
        """magnitude / norm. DoRA takes the LM head's norms by row, and the embedding's by column."""
        lora, saved = self.layer.lora, self.layer.weight
        if not (self.base and lora):
            return magnitude
        lora_a, lora_b, parts = lora.lora_a.load(), lora.lora_b.load(), []
        for rows in _chunks(self.vocab_size):
            weight = (saved.rows(rows).load() if saved else self._base_rows(rows)).float()
            chunk = slice(rows.start, rows.stop)
            if self.module == EMBEDDING:
                parts.append(squared_row_norms(weight.T, lora_a[:, chunk], lora_b, lora.scaling))
            else:
                parts.append(squared_row_norms(weight, lora_a, lora_b[chunk], lora.scaling))
        squared_norms = torch.stack(parts).sum(0) if self.module == EMBEDDING else torch.cat(parts)
        return magnitude.float() * squared_norms.rsqrt()

    def _bias(self) -> Tensor:
        layer, spec = self.layer, self.layout.spec
        bias = torch.zeros(self.vocab_size)
        if layer.bias:
            bias += layer.bias.load()
        elif self.base and "head" in spec.biased:
            bias += self.base.read_rows(f"{HEAD}.bias", (spec.vocab_size,), range(self.vocab_size))
        if layer.lora and layer.lora.bias:
            bias += layer.lora.scaling * layer.lora.bias.load().float()
        return bias


def _chunks(num_rows: int) -> Iterator[range]:
    return (range(start, min(start + _CHUNK_ROWS, num_rows)) for start in range(0, num_rows, _CHUNK_ROWS))
