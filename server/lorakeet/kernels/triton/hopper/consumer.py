"""A warpgroup that attends 64 packed query rows, with the softmax overlapped with the matmuls."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
    warpgroup_mma_wait,
)

from lorakeet.kernels.triton.attention_tiles import BLOCK_SIZE, LOG2_E, softmax_step
from lorakeet.kernels.triton.hopper.rings import ring_read, ring_release
from lorakeet.kernels.triton.hopper.work_items import (
    CONSUMER_ROWS,
    count_turns,
    key_tile_start,
    key_tiles,
    load_item,
    locate_rows,
    row_major_layout,
)

HIDDEN = gl.constexpr(1 << 30)
"""The position given to a row of padding, which no query can see."""


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def start_scores(q: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor) -> gl.tensor:
    BLOCK_N: gl.constexpr = k.shape[0]
    scores = gl.zeros([CONSUMER_ROWS, BLOCK_N], gl.float32, mma_layout(BLOCK_N))
    return warpgroup_mma(q, k.permute((1, 0)), scores, use_acc=False, is_async=True)


@gluon.jit
def first_tile_positions(last: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    """Of the keys in the tile that ends at `last`, whose last block `kv_producer` has shifted."""
    column, last_block = (
        gl.arange(0, BLOCK_N, gl.SliceLayout(0, mma_layout(BLOCK_N))),
        last - last % BLOCK_SIZE,
    )
    shifted, in_last_block = last + 1 - BLOCK_N + column, column >= BLOCK_N - BLOCK_SIZE
    positions = gl.where(in_last_block, shifted, last_block + BLOCK_SIZE - BLOCK_N + column)
    return gl.where(positions < gl.where(in_last_block, last_block, 0), HIDDEN, positions)


@gluon.jit
def pack_pairs(p: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds adjacent pairs into 32-bit words.

    Across a loop, LLVM would give each half a register of its own.
    """
    low, high = gl.split(gl.reshape(p, [p.shape[0], p.shape[1] // 2, 2]))
    CONVERT: gl.constexpr = (
        "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(CONVERT, "=r,r,r", [low, high], dtype=gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack_operand(words: gl.tensor, dtype: gl.constexpr, OUT_LAYOUT: gl.constexpr) -> gl.tensor:
    """The inverse of `pack_pairs`, as a matmul's left operand. It compiles to nothing."""
    pairs = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True)
    p = gl.reshape(pairs, [words.shape[0], 2 * words.shape[1]])
    return gl.convert_layout(p, gl.DotOperandLayout(0, OUT_LAYOUT, 2), assert_trivial=True)


@gluon.jit
def attend_tiles(
    state: gl.tuple,
    q: gl.shared_memory_descriptor,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    keys: gl.tuple,
    first_tile: gl.tensor,
    end_tile: gl.tensor,
    query_positions: gl.tensor,
    scale: gl.tensor,
    SOFTCAP: gl.constexpr,
    MASKED: gl.constexpr,
    WINDOW: gl.constexpr,
) -> gl.tuple:
    """Each round computes this tile's scores, and adds the previous tile's p @ v beneath their softmax."""
    packed_p, alpha, row_max, row_sum, acc, count = state
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    OUT_LAYOUT: gl.constexpr = acc.type.layout
    for key_tile in range(first_tile, end_tile):
        operand = unpack_operand(packed_p, q.dtype, OUT_LAYOUT)
        qk = start_scores(q, ring_read(k_ring, count + 1))
        acc *= gl.convert_layout(alpha, gl.SliceLayout(1, OUT_LAYOUT))[:, None]
        acc = warpgroup_mma(operand, ring_read(v_ring, count), acc, is_async=True)
        qk = warpgroup_mma_wait(1, deps=[qk])
        ring_release(k_ring, count + 1)
        positions = key_tile_start(keys, key_tile, BLOCK_N) + gl.arange(
            0, BLOCK_N, gl.SliceLayout(0, mma_layout(BLOCK_N))
        )
        p, alpha, row_max, row_sum = softmax_step(
            qk, row_max, row_sum, scale, gl.where(positions < 0, HIDDEN, positions), query_positions,
            SOFTCAP, MASKED, WINDOW,
        )  # fmt: skip
        # This wait passes at once. Its branch keeps ptxas from moving the wait below above the softmax.
        ring_read(v_ring, count)
        acc, _ = warpgroup_mma_wait(0, deps=[acc, operand])
        ring_release(v_ring, count)
        packed_p, count = pack_pairs(p, q.dtype), count + 1
    return packed_p, alpha, row_max, row_sum, acc, count


@gluon.jit
def consumer(
    q_ring: gl.tuple,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    tiles_ptr: gl.tensor,
    out_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    num_items: gl.tensor,
    scale: gl.tensor,
    FIRST_ROW: gl.constexpr,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    SOFTCAP: gl.constexpr,
    WINDOW: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    BLOCK_N: gl.constexpr = k_ring[0].shape[1]
    BLOCK_D: gl.constexpr = k_ring[0].shape[2]
    GROUP_SIZE: gl.constexpr = NUM_HEADS // NUM_KV_HEADS
    SCORE_ROWS: gl.constexpr = gl.SliceLayout(1, mma_layout(BLOCK_N))
    OUT_LAYOUT: gl.constexpr = mma_layout(BLOCK_D)
    STORE_LAYOUT: gl.constexpr = row_major_layout(BLOCK_D, 4)
    count = 0
    for turn in range(count_turns(num_items)):
        item = load_item(tiles_ptr, turn, NUM_KV_HEADS)
        keys = key_tiles(item, GROUP_SIZE, BLOCK_N, WINDOW)
        _, context_len, first_row, _, _, kv_head = item
        _, last, num_tiles, _, num_masked = keys
        packed = first_row + FIRST_ROW + gl.arange(0, CONSUMER_ROWS, SCORE_ROWS)
        positions = gl.minimum(context_len + packed // GROUP_SIZE, last)[:, None]

        q = ring_read(q_ring, turn)
        qk = warpgroup_mma_wait(0, deps=[start_scores(q, ring_read(k_ring, count))])
        ring_release(k_ring, count)
        row_max = gl.full([CONSUMER_ROWS], -1e30, gl.float32, SCORE_ROWS)
        row_sum = gl.zeros([CONSUMER_ROWS], gl.float32, SCORE_ROWS)
        if sinks_ptr is not None:
            row_max = gl.load(sinks_ptr + kv_head * GROUP_SIZE + packed % GROUP_SIZE) * LOG2_E
            row_sum += 1
        p, alpha, row_max, row_sum = softmax_step(
            qk, row_max, row_sum, scale, first_tile_positions(last, BLOCK_N), positions, SOFTCAP, True, WINDOW
        )
        state = (
            pack_pairs(p, q.dtype),
            alpha,
            row_max,
            row_sum,
            gl.zeros([CONSUMER_ROWS, BLOCK_D], gl.float32, OUT_LAYOUT),
            count,
        )
        state = attend_tiles(
            state, q, k_ring, v_ring, keys, 1, num_masked, positions, scale, SOFTCAP, True, WINDOW
        )
        state = attend_tiles(
            state, q, k_ring, v_ring, keys, num_masked, num_tiles, positions, scale, SOFTCAP, False, 0
        )
        packed_p, alpha, row_max, row_sum, acc, count = state
        operand = unpack_operand(packed_p, q.dtype, OUT_LAYOUT)
        acc *= gl.convert_layout(alpha, gl.SliceLayout(1, OUT_LAYOUT))[:, None]
        acc = warpgroup_mma(operand, ring_read(v_ring, count), acc)
        ring_release(v_ring, count)
        count += 1

        # The output goes through the queries' buffer, so that it is written to global memory in whole rows.
        q.store((acc * gl.convert_layout(1 / row_sum, gl.SliceLayout(1, OUT_LAYOUT))[:, None]).to(q.dtype))
        out = q.load(STORE_LAYOUT)
        ring_release(q_ring, turn)
        row = FIRST_ROW + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, STORE_LAYOUT))[:, None]
        column = gl.arange(0, BLOCK_D, gl.SliceLayout(0, STORE_LAYOUT))[None, :]
        index, row_mask = locate_rows(item, row, NUM_HEADS, GROUP_SIZE)
        out_ptrs, mask = out_ptr + index.to(gl.int64) * HEAD_DIM + column, row_mask & (column < HEAD_DIM)
        if GATED:
            out *= gl.load(out_ptrs, mask)
        gl.store(out_ptrs, out, mask)
