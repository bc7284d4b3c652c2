"""The form that an adapter has in memory.

It is one contiguous buffer, which starts with a table of its own contents. The table's offsets count from
the start of the buffer, so the buffer can lie anywhere in the pool, and a batch names an adapter by its
address alone. That is why no CUDA graph depends on which adapters are resident.

The table has one `ENTRY` for each linear module and each norm of the base model. A is [rank, inputs] and B
is [outputs, rank], as PEFT saves them and at their true rank, so packing is little more than copying.
One exception keeps every load wide with no padding: B's ranks past the last multiple of GRAIN follow it,
from the next unit, as [rest, outputs].

`gain` and `shift` are float32 vectors. Those of a norm replace its weight and its bias. Those of a stack's
first module span the whole stack, whose product they scale and then add to: DoRA, and B's bias.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

UNIT = 64
"""Addresses and offsets count in this many bytes, so that an int32 spans 128 GiB."""

RANK_ALIGN = 8

ENTRY = np.dtype([("a", "i4"), ("b", "i4"), ("rank", "i4"), ("scale", "f4"), ("gain", "i4"), ("shift", "i4")])
"""A rank of 0, or an offset of 0, leaves the module alone."""


def units(size_bytes: int) -> int:
    return -(-size_bytes // UNIT)


class TensorRef(NamedTuple):
    """Where a tensor lies in an adapter's buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def view(self, pool: Tensor, address: int) -> Tensor:
        start = (address + self.offset) * UNIT
        size = torch.Size(self.shape).numel() * self.dtype.itemsize
        return pool[start : start + size].view(self.dtype).view(self.shape)


class TableOverride(NamedTuple):
    """What an adapter does to the embedding or to the head, in this order. Only `share` is split by rank."""

    share: TensorRef | None = None
    """Replaces the rank's rows of the base's table."""
    tokens: TensorRef | None = None
    """In rising order, those whose `rows` are replaced or added."""
    rows: TensorRef | None = None
    a: TensorRef | None = None
    b: TensorRef | None = None
    scale: float = 0.0
    gain: TensorRef | None = None
    bias: TensorRef | None = None
    """Replaces the head's."""


class VocabOverride(NamedTuple):
    """The host applies these outside the graphs, so it keeps their places itself."""

    size: int
    embedding: TableOverride
    head: TableOverride
