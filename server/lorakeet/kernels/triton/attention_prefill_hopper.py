"""Paged prefill attention for Hopper, with the schedule of FlashAttention-3.

It is written in Gluon, Triton's lower-level language, because Triton's compiler cannot overlap the softmax
with the matmuls, nor fill one tile from several blocks by TMA. Each SM runs one persistent program, whose
warps are specialized. One producer loads keys and values by TMA, block by block, and another loads queries.
Two consumer warpgroups take 64 packed query rows each, and compute one tile's softmax while the tensor cores
multiply the previous tile's probabilities by its values.

They hand tiles over in rings of shared memory, where every slot has a "full" and an "empty" mbarrier. Each
side counts the slots that it has used, and that count gives the slot and the barrier's phase.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.triton.attention_prefill import (
    CONTEXT_LEN,
    FIRST_PACKED_ROW,
    NUM_PACKED_ROWS,
    QUERY_START,
    TABLE_OFFSET,
    TILE_COLUMNS,
    plan_tiles,
)
from lorakeet.kernels.triton.attention_tiles import BLOCK_SIZE, softmax_step
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig

CONSUMER_ROWS, NUM_CONSUMERS, QUERY_WARPS = map(gl.constexpr, (64, 2, 2))
SWIZZLE_COLUMNS = gl.constexpr(64)
"""Shared memory holds a tile as strips of this many columns. One TMA copy fills one block of one strip."""
HIDDEN = gl.constexpr(1 << 30)
"""The position given to a row of padding, which no query can see."""
_TMA_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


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


@gluon.jit
def work_item(turn: gl.tensor) -> gl.tensor:
    """The items are sorted longest first. Dealing them back and forth evens out the programs' totals."""
    program, num_programs = gl.program_id(0), gl.num_programs(0)
    return turn * num_programs + gl.where(turn % 2 == 0, program, num_programs - 1 - program)


@gluon.jit
def count_turns(num_items: gl.tensor) -> gl.tensor:
    whole = num_items // gl.num_programs(0)
    return whole + (work_item(whole) < num_items).to(gl.int32)


@gluon.jit
def load_item(tiles_ptr: gl.tensor, turn: gl.tensor, NUM_KV_HEADS: gl.constexpr) -> gl.tuple:
    """The columns of its tile, and its KV head."""
    item = work_item(turn)
    ptr = tiles_ptr + item // NUM_KV_HEADS * TILE_COLUMNS
    return (
        gl.load(ptr + QUERY_START),
        gl.load(ptr + CONTEXT_LEN),
        gl.load(ptr + FIRST_PACKED_ROW),
        gl.load(ptr + NUM_PACKED_ROWS),
        gl.load(ptr + TABLE_OFFSET),
        item % NUM_KV_HEADS,
    )


@gluon.jit
def key_tiles(
    item: gl.tuple, GROUP_SIZE: gl.constexpr, BLOCK_N: gl.constexpr, WINDOW: gl.constexpr
) -> gl.tuple:
    """An item's first and last visible key, its number of key tiles, and how many of those need a mask: on
    the diagonal, and in all. Key tiles are laid backward from the end of the last key's block."""
    _, context_len, first_row, num_rows, _, _ = item
    first = context_len + first_row // GROUP_SIZE
    last = context_len + (first_row + num_rows - 1) // GROUP_SIZE
    window = WINDOW if WINDOW > 0 else 1 << 30
    first_key, first_seen_by_all = gl.maximum(first - window + 1, 0), gl.maximum(last - window + 1, 0)
    top = last | (BLOCK_SIZE - 1)
    num_diagonal, num_tiles = (top - first) // BLOCK_N + 1, (top - first_key) // BLOCK_N + 1
    num_unmasked = gl.maximum((top + 1 - first_seen_by_all) // BLOCK_N - num_diagonal, 0)
    return first_key, last, num_tiles, num_diagonal, num_tiles - num_unmasked


@gluon.jit
def key_tile_start(keys: gl.tuple, index: gl.tensor, BLOCK_N: gl.constexpr) -> gl.tensor:
    """The masked tiles come first, from both ends, and then those between them."""
    _, last, num_tiles, num_diagonal, num_masked = keys
    at_edge, between = num_tiles - 1 - (index - num_diagonal), index - num_masked + num_diagonal
    back = gl.where(index < num_diagonal, index, gl.where(index < num_masked, at_edge, between))
    return (last | (BLOCK_SIZE - 1)) + 1 - (back + 1) * BLOCK_N


@gluon.jit
def locate_rows(
    item: gl.tuple, row: gl.tensor, NUM_HEADS: gl.constexpr, GROUP_SIZE: gl.constexpr
) -> gl.tuple:
    """For packed rows of an item: their indices in [rows * heads], and their mask."""
    query_start, _, first_row, num_rows, _, kv_head = item
    packed = first_row + row
    return (
        query_start + packed // GROUP_SIZE
    ) * NUM_HEADS + kv_head * GROUP_SIZE + packed % GROUP_SIZE, row < num_rows


@gluon.constexpr_function
def row_major_layout(block_d: int, num_warps: int) -> gl.BlockedLayout:
    """16 bytes for each thread."""
    return gl.BlockedLayout([1, 8], [256 // block_d, block_d // 8], [num_warps, 1], [1, 0])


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
        for consumer in gl.static_range(NUM_CONSUMERS):
            buffer, full = ring_acquire(q_rings[consumer], turn)
            row = consumer * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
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
def consumer(
    q_ring: gl.tuple,
    k_ring: gl.tuple,
    v_ring: gl.tuple,
    tiles_ptr: gl.tensor,
    out_ptr: gl.tensor,
    num_items: gl.tensor,
    scale: gl.tensor,
    FIRST_ROW: gl.constexpr,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    SOFTCAP: gl.constexpr,
    WINDOW: gl.constexpr,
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
        _, context_len, first_row, _, _, _ = item
        _, last, num_tiles, _, num_masked = keys
        packed = first_row + FIRST_ROW + gl.arange(0, CONSUMER_ROWS, SCORE_ROWS)
        positions = gl.minimum(context_len + packed // GROUP_SIZE, last)[:, None]

        q = ring_read(q_ring, turn)
        qk = warpgroup_mma_wait(0, deps=[start_scores(q, ring_read(k_ring, count))])
        ring_release(k_ring, count)
        row_max = gl.full([CONSUMER_ROWS], -1e30, gl.float32, SCORE_ROWS)
        row_sum = gl.zeros([CONSUMER_ROWS], gl.float32, SCORE_ROWS)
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
        gl.store(out_ptr + index.to(gl.int64) * HEAD_DIM + column, out, row_mask & (column < HEAD_DIM))


@gluon.jit(do_not_specialize=["num_items"])
def attention_prefill_hopper(
    tiles_ptr: gl.tensor,
    block_tables_ptr: gl.tensor,
    q_ptr: gl.tensor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    out_ptr: gl.tensor,
    scale: gl.tensor,
    num_items: gl.tensor,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    SOFTCAP: gl.constexpr,
    WINDOW: gl.constexpr,
    BLOCK_D: gl.constexpr,
    BLOCK_N: gl.constexpr,
    Q_SLOTS: gl.constexpr,
    KV_SLOTS: gl.constexpr,
) -> None:
    """One program takes its share of the items. An item is one tile of one KV head's packed queries."""
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    q_rings = (
        new_ring(dtype, Q_SLOTS, CONSUMER_ROWS, BLOCK_D, 32 * QUERY_WARPS, 1),
        new_ring(dtype, Q_SLOTS, CONSUMER_ROWS, BLOCK_D, 32 * QUERY_WARPS, 1),
    )
    k_ring = new_ring(dtype, KV_SLOTS, BLOCK_N, BLOCK_D, 1, NUM_CONSUMERS)
    v_ring = new_ring(dtype, KV_SLOTS, BLOCK_N, BLOCK_D, 1, NUM_CONSUMERS)
    gl.warp_specialize(
        [
            (consumer, (
                q_rings[0], k_ring, v_ring, tiles_ptr, out_ptr, num_items, scale, 0 * CONSUMER_ROWS,
                NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, SOFTCAP, WINDOW,
            )),
            (consumer, (
                q_rings[1], k_ring, v_ring, tiles_ptr, out_ptr, num_items, scale, CONSUMER_ROWS,
                NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, SOFTCAP, WINDOW,
            )),
            (query_producer, (q_rings, tiles_ptr, q_ptr, num_items, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM)),
            (kv_producer, (
                k_ring, v_ring, k_desc, v_desc, tiles_ptr, block_tables_ptr, num_items,
                NUM_HEADS, NUM_KV_HEADS, WINDOW,
            )),
        ],
        worker_num_warps=[4, QUERY_WARPS, 1],
        worker_num_regs=[224, 56, 56],
    )  # fmt: skip


def config_name(spec: CacheSpec) -> str | None:
    """None for heads that this kernel cannot take: MLA's, and those whose rows are not 16-byte aligned."""
    heads = spec.heads
    if heads.latent_dim or heads.head_dim % 16:
        return None
    return f"prefill_hopper/{_block_d(spec)}"


def _block_d(spec: CacheSpec) -> int:
    return next(size for size in (64, 128, 256) if spec.heads.head_dim <= size)


class HopperPrefill:
    """For one cache group."""

    def __init__(self, gpu: Gpu, spec: CacheSpec, config: LaunchConfig) -> None:
        self._gpu, self._spec, self._config = gpu, spec, config

    def plan(self, batch: Batch, table_offsets: Ints) -> Ints:
        return plan_tiles(batch, self._spec.heads, NUM_CONSUMERS.value * CONSUMER_ROWS.value, table_offsets)

    def run(
        self,
        *,
        tiles: Tensor,
        block_tables: Tensor,
        q: Tensor,
        q_rope: Tensor | None,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        heads, block_d = self._spec.heads, _block_d(self._spec)
        box = [1, BLOCK_SIZE.value, SWIZZLE_COLUMNS.value]
        k_desc, v_desc = (
            TensorDescriptor.from_tensor(half.flatten(0, 1), box, _TMA_LAYOUT) for half in cache
        )
        num_items = len(tiles) * heads.num_kv_heads
        self._gpu.launch(
            attention_prefill_hopper,
            min(num_items, self._gpu.num_sms),
            tiles_ptr=tiles,
            block_tables_ptr=block_tables,
            q_ptr=q,
            k_desc=k_desc,
            v_desc=v_desc,
            out_ptr=out,
            scale=heads.scale,
            num_items=num_items,
            NUM_HEADS=heads.num_heads,
            NUM_KV_HEADS=heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
            SOFTCAP=heads.softcap,
            WINDOW=self._spec.window,
            BLOCK_D=block_d,
            BLOCK_N=self._config.block_n,
            Q_SLOTS=1 if block_d > 128 or self._config.num_stages > 2 else 2,
            KV_SLOTS=self._config.num_stages,
            num_warps=4,
        )
