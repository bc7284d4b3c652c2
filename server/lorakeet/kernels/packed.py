"""The form that an adapter has in memory.

It is one contiguous buffer, which starts with a table of its own contents. The table's offsets count from
the start of the buffer, so the buffer can lie anywhere in the pool, and a batch names an adapter by its
address alone. That is why no CUDA graph depends on which adapters are resident.

The table has one `ENTRY` for each linear module of the base model. A is [rank, inputs] and B is
[outputs, rank], as PEFT saves them and at their true rank, so packing is little more than copying.
One exception keeps every load wide with no padding: B's ranks past the last multiple of GRAIN follow it,
from the next unit, as [rest, outputs].
"""

import numpy as np

UNIT = 64
"""Addresses and offsets count in this many bytes, so that an int32 spans 128 GiB."""

GRAIN = 8

ENTRY = np.dtype([("a", np.int32), ("b", np.int32), ("rank", np.int32), ("scale", np.float32)])
"""A rank of 0 leaves the module alone."""


def units(size_bytes: int) -> int:
    return -(-size_bytes // UNIT)
