"""The layout of an adapter in memory. Importing this loads no torch.

An adapter is one contiguous buffer that starts with a table of its own contents. The table's offsets are
relative to the buffer, so the buffer can lie anywhere in the pool, and a batch refers to an adapter by its
address alone. That is why no CUDA graph depends on which adapters are resident.

The table has one `ENTRY` for each linear module and each norm of the base model. A is [rank, inputs] and B
is [outputs, rank], as PEFT saves them and with no padding, so packing is little more than copying. There is
one exception, which keeps loads vectorized for any rank: B is cut at the last multiple of RANK_ALIGN, and the
remaining ranks follow it, from the next UNIT, transposed to [remainder, outputs].

`gain` and `shift` are float32 vectors. For a norm they replace its weight and bias. For the first module of
a `Linear` they span all of its outputs, which are multiplied by the gain (DoRA) before the shift (B's bias)
is added.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import torch

UNIT = 64
"""Addresses and offsets count in this many bytes, so that an int32 spans 128 GiB."""

RANK_ALIGN = 8

ENTRY = np.dtype([("a", "i4"), ("b", "i4"), ("rank", "i4"), ("scale", "f4"), ("gain", "i4"), ("shift", "i4")])
"""A rank of 0 means that the module has no LoRA, and a gain or shift of 0 that it has no such vector."""


def units(size_bytes: int) -> int:
    return -(-size_bytes // UNIT)


class TensorRef(NamedTuple):
    """Where a tensor lies in an adapter's buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: "torch.dtype"

    def view(self, pool: "torch.Tensor", address: int) -> "torch.Tensor":
        start = (address + self.offset) * UNIT
        size = math.prod(self.shape) * self.dtype.itemsize
        return pool[start : start + size].view(self.dtype).view(self.shape)


class TableOverride(NamedTuple):
    """An adapter's changes to the embedding or the LM head, which apply in the order of these fields."""

    share: TensorRef | None = None
    """Replaces this rank's shard of the base's table. The other tensors are whole on every rank."""
    tokens: TensorRef | None = None
    """The sorted ids of the tokens whose rows are replaced by, or added from, `rows`."""
    rows: TensorRef | None = None
    a: TensorRef | None = None
    b: TensorRef | None = None
    scale: float = 0.0
    gain: TensorRef | None = None
    bias: TensorRef | None = None
    """Replaces the LM head's bias."""


class VocabOverride(NamedTuple):
    """These are applied outside the CUDA graphs, so the host keeps their offsets, not the adapter's table."""

    size: int
    embedding: TableOverride
    head: TableOverride
    score: TensorRef | None = None
    """[labels, hidden]. A classification head, which takes the LM head's place."""
