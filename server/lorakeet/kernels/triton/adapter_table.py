"""Reads the table at the start of a packed adapter (see `packed`)."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import packed

RANK_ALIGN = tl.constexpr(packed.RANK_ALIGN)
UNIT = tl.constexpr(packed.UNIT)
ENTRY_A, ENTRY_B, ENTRY_RANK, ENTRY_SCALE, ENTRY_GAIN, ENTRY_SHIFT, ENTRY_WORDS = map(tl.constexpr, range(7))


class RowAdapters(NamedTuple):
    """For the kernels that apply an adapter's gains and shifts. Both are None if no adapter has any."""

    addresses: Tensor | None = None
    """Of each row's adapter."""
    pool: Tensor | None = None


@triton.jit
def elements_per_unit(pool_ptr: tl.tensor) -> tl.tensor:
    return UNIT * 8 // pool_ptr.dtype.element_ty.primitive_bitwidth


@triton.jit
def load_field(pool_ptr: tl.tensor, adapter: tl.tensor, module: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    """0 for a row with no adapter."""
    table_ptr = pool_ptr.to(tl.pointer_type(tl.int32)) + adapter.to(tl.int64) * (UNIT // 4)
    return tl.load(table_ptr + module * ENTRY_WORDS + FIELD, adapter >= 0, other=0)


@triton.jit
def load_entry(pool_ptr: tl.tensor, adapter: tl.tensor, module: tl.tensor, MATRIX: tl.constexpr) -> tl.tuple:
    """A pointer to a module's A or B, its rank, and its scale."""
    offset = load_field(pool_ptr, adapter, module, MATRIX)
    rank = load_field(pool_ptr, adapter, module, ENTRY_RANK)
    scale = load_field(pool_ptr, adapter, module, ENTRY_SCALE).to(tl.float32, bitcast=True)
    return pool_ptr + (adapter.to(tl.int64) + offset) * elements_per_unit(pool_ptr), rank, scale


@triton.jit
def aligned_ranks(rank: tl.tensor) -> tl.tensor:
    """How many of B's ranks are stored as [outputs, ranks]."""
    return rank // RANK_ALIGN * RANK_ALIGN


@triton.jit
def remainder_ptr(b_ptr: tl.tensor, out_features: tl.tensor, aligned: tl.tensor) -> tl.tensor:
    """Where B's other ranks are, as [ranks, outputs]."""
    return b_ptr + tl.cdiv(out_features * aligned, elements_per_unit(b_ptr)) * elements_per_unit(b_ptr)


@triton.jit
def load_adapter_vector(
    default: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    row: tl.tensor,
    module: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    FIELD: tl.constexpr,
) -> tl.tensor:
    """The gain or the shift that a row's adapter has for a module; `default` if it has none."""
    if adapters_ptr is not None:
        adapter = tl.load(adapters_ptr + row)
        offset = load_field(pool_ptr, adapter, module, FIELD)
        vector_ptr = pool_ptr.to(tl.pointer_type(tl.float32)) + (adapter.to(tl.int64) + offset) * (UNIT // 4)
        default = tl.where(offset > 0, tl.load(vector_ptr + columns, mask & (offset > 0), other=0.0), default)
    return default
