"""Rings of shared memory, through which specialized warps hand tiles to each other.

Every slot has a "full" and an "empty" mbarrier. Each side counts the slots that it has used, and that count
gives the slot and the barrier's phase.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
)


@gluon.jit
def new_ring(
    dtype: gl.constexpr,
    SLOTS: gl.constexpr,
    ROWS: gl.constexpr,
    BLOCK_D: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> gl.tuple:
    buffers = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, BLOCK_D], gl.NVMMASharedLayout(128, 16, rank=2))
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=WRITERS)
        mbarrier.init(empty.index(slot), count=READERS)
    return buffers, full, empty


@gluon.jit
def ring_acquire(ring: gl.tuple, count: gl.tensor) -> gl.tuple:
    """Waits until the next slot is empty. Returns its buffer, and the barrier that says when it is full."""
    buffers, full, empty = ring
    slot, lap = count % buffers.shape[0], count // buffers.shape[0]
    mbarrier.wait(empty.index(slot), (lap & 1) ^ 1)
    return buffers.index(slot), full.index(slot)


@gluon.jit
def ring_read(ring: gl.tuple, count: gl.tensor) -> gl.shared_memory_descriptor:
    buffers, full, _ = ring
    slot, lap = count % buffers.shape[0], count // buffers.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return buffers.index(slot)


@gluon.jit
def ring_release(ring: gl.tuple, count: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(count % ring[0].shape[0]))
