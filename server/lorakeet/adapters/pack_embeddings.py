"""Packs an adapter's changes to the embedding and the LM head."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.adapters.base import BaseModelView, squared_row_norms
from lorakeet.adapters.embeddings import VocabLayer, Vocabulary
from lorakeet.adapters.tensors import LazyTensor
from lorakeet.adapters.writer import BufferWriter
from lorakeet.kernels.packed import TableOverride, TensorRef, VocabOverride
from lorakeet.models.layout import EMBEDDING, HEAD, Layout

_CHUNK_ROWS = 1024
"""These matrices are large, so comparisons and norms take this many rows at a time."""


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
        shape = layout.vocab_shard_size, weight.shape[1]
        shard = weight.slice(token_ids, range(shape[1]))
        if shard.shape != shape:
            shard = shard.map(shape, lambda rows: functional.pad(rows, (0, 0, 0, shape[0] - len(rows))))
        return self.writer.add(shard, self.dtype)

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

    def _base_weight(self) -> Tensor:
        assert self.base
        spec = self.layout.spec
        return self.base.weights.get_tensor(
            f"{EMBEDDING if spec.tie_word_embeddings else self.module}.weight",
            (spec.vocab_size, spec.hidden_size),
        )

    def _equals_base(self, weight: LazyTensor) -> bool:
        if self.base is None:
            return False
        common = min(self.vocab_size, self.layout.spec.vocab_size)
        chunks = (matrix[:common].split(_CHUNK_ROWS) for matrix in (weight.load(), self._base_weight()))
        return all(
            torch.equal(saved.to(self.dtype), base.to(self.dtype))
            for saved, base in zip(*chunks, strict=True)
        )

    def _rows(self, ids: Tensor) -> Tensor:
        """The rows of added and of trainable tokens."""
        layer, hidden_size = self.layer, self.layout.spec.hidden_size
        rows = layer.weight.load()[ids].float() if layer.weight else torch.empty(len(ids), hidden_size)
        if layer.trainable_rows:
            trainable = torch.searchsorted(ids, torch.tensor(layer.trainable_tokens))
            rows[trainable] = layer.trainable_rows.load().float()
        return rows

    def _dora_gain(self, magnitude: Tensor) -> Tensor:
        """magnitude / norm. DoRA takes the LM head's norms by row, and the embedding's by column."""
        lora = self.layer.lora
        if not (self.base and lora):
            return magnitude
        weight = self.layer.weight.load() if self.layer.weight else self._base_weight()[: self.vocab_size]
        lora_a, lora_b, chunks = lora.lora_a.load(), lora.lora_b.load(), weight.split(_CHUNK_ROWS)
        if self.module == EMBEDDING:
            pairs = zip(chunks, lora_a.split(_CHUNK_ROWS, dim=1), strict=True)
            squared_norms = torch.stack(
                [squared_row_norms(rows.float().T, a, lora_b, lora.scaling) for rows, a in pairs]
            ).sum(0)
        else:
            pairs = zip(chunks, lora_b.split(_CHUNK_ROWS), strict=True)
            squared_norms = torch.cat(
                [squared_row_norms(rows.float(), lora_a, b, lora.scaling) for rows, b in pairs]
            )
        return magnitude.float() * squared_norms.rsqrt()

    def _bias(self) -> Tensor:
        layer, spec = self.layer, self.layout.spec
        bias = torch.zeros(self.vocab_size)
        if layer.bias:
            bias += layer.bias.load()
        elif self.base and "head" in spec.biased:
            bias += self.base.weights.get_tensor(f"{HEAD}.bias", (spec.vocab_size,))[: self.vocab_size]
        if layer.lora and layer.lora.bias:
            bias += layer.lora.scaling * layer.lora.bias.load().float()
        return bias
