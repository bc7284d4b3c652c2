"""Reads the table at the start of an adapter (see `packed`)."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import packed

RANK_ALIGN = tl.constexpr(packed.RANK_ALIGN)
UNIT = tl.constexpr(packed.UNIT)
FIELDS = tl.constexpr(packed.ENTRY.itemsize // 4)
A, B, RANK, SCALE, GAIN, SHIFT = map(tl.constexpr, range(6))


class RowAdapterTable(NamedTuple):
    """Each row's adapter, for the kernels that take gains and shifts. Batches with none give neither."""

    adapters: Tensor | None = None
    pool: Tensor | None = None


@triton.jit
def unit(pool: tl.tensor) -> tl.tensor:
    return UNIT * 8 // pool.dtype.element_ty.primitive_bitwidth


@triton.jit
def read_field(pool: tl.tensor, adapter: tl.tensor, module: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    table = pool.to(tl.pointer_type(tl.int32)) + adapter.to(tl.int64) * (UNIT // 4)
    return tl.load(table + module * FIELDS + FIELD, adapter >= 0, other=0)


@triton.jit
def read_module(pool: tl.tensor, adapter: tl.tensor, module: tl.tensor, MATRIX: tl.constexpr) -> tl.tuple:
    """The address of a module's A or B, its rank and its scale."""
    offset = read_field(pool, adapter, module, MATRIX)
    rank = read_field(pool, adapter, module, RANK)
    scale = read_field(pool, adapter, module, SCALE).to(tl.float32, bitcast=True)
    return pool + (adapter.to(tl.int64) + offset) * unit(pool), rank, scale


@triton.jit
def own_or(
    base: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    row: tl.tensor,
    module: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    FIELD: tl.constexpr,
) -> tl.tensor:
    """The gain or the shift that a row's adapter has for a module; `base` where it has none."""
    if adapters is not None:
        adapter = tl.load(adapters + row)
        offset = read_field(pool, adapter, module, FIELD)
        vector = pool.to(tl.pointer_type(tl.float32)) + (adapter.to(tl.int64) + offset) * (UNIT // 4)
        base = tl.where(offset > 0, tl.load(vector + columns, inside & (offset > 0), other=0.0), base)
    return base
