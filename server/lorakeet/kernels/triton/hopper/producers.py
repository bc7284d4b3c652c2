"""The warps that load queries, keys and values into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
)

from lorakeet.kernels.triton.attention_tiles import BLOCK_SIZE
from lorakeet.kernels.triton.hopper.rings import ring_acquire
from lorakeet.kernels.triton.hopper.work_items import (
    CONSUMER_ROWS,
    NUM_CONSUMERS,
    count_turns,
    key_tile_start,
    key_tiles,
    load_item,
    locate_rows,
    row_major_layout,
)

QUERY_WARPS = gl.constexpr(2)
SWIZZLE_COLUMNS = gl.constexpr(64)
"""Shared memory holds a tile as strips of this many columns. One TMA copy fills one block of one strip."""


@gluon.jit
def query_producer(
    q_rings: gl.tuple,
    tiles_ptr: gl.tensor,
    q_ptr: gl.tensor,
    num_items: gl.tensor,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
) -> None:
    """Packed rows are not evenly spaced, so they come by cp.async."""
    BLOCK_D: gl.constexpr = q_rings[0][0].shape[2]
    LAYOUT: gl.constexpr = row_major_layout(BLOCK_D, QUERY_WARPS)
    column = gl.arange(0, BLOCK_D, gl.SliceLayout(0, LAYOUT))[None, :]
    for turn in range(count_turns(num_items)):
        item = load_item(tiles_ptr, turn, NUM_KV_HEADS)
        for reader in gl.static_range(NUM_CONSUMERS):
            buffer, full = ring_acquire(q_rings[reader], turn)
            row = reader * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
            index, row_mask = locate_rows(item, row, NUM_HEADS, NUM_HEADS // NUM_KV_HEADS)
            q_ptrs = q_ptr + index.to(gl.int64) * HEAD_DIM + column  # [CONSUMER_ROWS, BLOCK_D]
            async_copy.async_copy_global_to_shared(buffer, q_ptrs, row_mask & (column < HEAD_DIM))
            async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def load_blocks(
    ring: gl.tuple, count: gl.tensor, desc: tma.tensor_descriptor, blocks: gl.tuple, shift: gl.tensor
) -> None:
    """Fills the next slot. The tokens of its last block move up by `shift` rows, behind zeros."""
    buffer, full = ring_acquire(ring, count)
    NUM_BLOCKS: gl.constexpr = len(blocks)
    NUM_STRIPS: gl.constexpr = buffer.shape[1] // SWIZZLE_COLUMNS
    pieces = buffer._reinterpret(
        desc.dtype, [NUM_STRIPS * NUM_BLOCKS, 1, BLOCK_SIZE, SWIZZLE_COLUMNS], desc.layout
    )
    mbarrier.expect(full, NUM_STRIPS * NUM_BLOCKS * desc.block_type.nbytes)
    for block in gl.static_range(NUM_BLOCKS):
        for strip in gl.static_range(NUM_STRIPS):
            origin = [blocks[block], -shift if block == NUM_BLOCKS - 1 else 0, strip * SWIZZLE_COLUMNS]
            tma.async_copy_global_to_shared(desc, origin, full, pieces.index(strip * NUM_BLOCKS + block))


@gluon.jit
def kv_producer(
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    tiles_ptr: gl.tensor,
    block_tables_ptr: gl.tensor,
    num_items: gl.tensor,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    WINDOW: gl.constexpr,
) -> None:
    """The descriptors see the cache as [blocks * KV heads, BLOCK_SIZE, head_dim].

    Unwritten memory may hold a NaN, and 0 * NaN is NaN, so it must never be loaded. TMA gives zeros for
    coordinates out of bounds. So a block before the first visible one is given a negative index, and the last
    block is loaded from a negative token, such that it ends at the last key.
    """
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    count = 0
    for turn in range(count_turns(num_items)):
        item = load_item(tiles_ptr, turn, NUM_KV_HEADS)
        keys = key_tiles(item, NUM_HEADS // NUM_KV_HEADS, BLOCK_N, WINDOW)
        _, _, _, _, table_offset, kv_head = item
        first_key, last, num_tiles, _, _ = keys
        for key_tile in range(num_tiles):
            first_block, blocks = key_tile_start(keys, key_tile, BLOCK_N) // BLOCK_SIZE, ()
            for index in gl.static_range(BLOCK_N // BLOCK_SIZE):
                is_visible = first_block + index >= first_key // BLOCK_SIZE
                block = gl.load(block_tables_ptr + table_offset + first_block + index, is_visible, other=-1)
                blocks = blocks + (block * NUM_KV_HEADS + kv_head,)  # type: ignore[assignment]  # noqa: RUF005
            shift = gl.where(key_tile == 0, BLOCK_SIZE - 1 - last % BLOCK_SIZE, 0)
            load_blocks(k_ring, count, k_desc, blocks, shift)
            load_blocks(v_ring, count, v_desc, blocks, shift)
            count += 1
