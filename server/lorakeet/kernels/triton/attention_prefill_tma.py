"""Prefill attention that loads keys and values by TMA.

TMA loads a tile from contiguous memory, and a tile of keys spans several blocks of the paged cache. So the
prefills' keys and values are first gathered into a contiguous buffer. That copy is linear in the context,
while attention is quadratic.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lorakeet.kernels.batch import Batch, BlockTables, Ints, exclusive_cumsum, expand_counts
from lorakeet.kernels.kv_cache import MAX_GATHER_BYTES, CacheSpec
from lorakeet.kernels.triton.attention_prefill import (
    KEY_OFFSET,
    TILE_COLUMNS,
    key_ranges,
    locate_queries,
    plan_tiles,
)
from lorakeet.kernels.triton.attention_tiles import (
    BLOCK_SIZE,
    init_softmax,
    load_rows,
    softmax_step,
    store_output,
)
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig

# The columns of the gather table, which has a row for each block of the contiguous buffer.
SOURCE_BLOCK, NUM_TOKENS, GATHER_COLUMNS = map(tl.constexpr, range(3))

MIN_QUERIES_PER_KEY = 256
"""With fewer, as in a short turn after a long cached prefix, the gather costs more than TMA gains."""
L2_BYTES = 32 << 20


@triton.jit(do_not_specialize=["num_blocks"])
def attention_gather_kv(
    gather_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_blocks: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """One program copies one KV head of one block into out, [2, KV heads, tokens, HEAD_DIM].

    Tokens past a sequence's end become zeros: attention loads whole tiles, and 0 * NaN is NaN.
    """
    block, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    source_block = tl.load(gather_ptr + block * GATHER_COLUMNS + SOURCE_BLOCK).to(tl.int64)
    token = tl.arange(0, BLOCK_SIZE)[:, None]
    mask = token < tl.load(gather_ptr + block * GATHER_COLUMNS + NUM_TOKENS)
    offsets = token * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    source = (source_block * NUM_KV_HEADS + kv_head) * (BLOCK_SIZE * HEAD_DIM) + offsets
    k, v = tl.load(k_cache_ptr + source, mask, other=0.0), tl.load(v_cache_ptr + source, mask, other=0.0)
    tl.store(out_ptr + (kv_head * num_blocks + block) * (BLOCK_SIZE * HEAD_DIM) + offsets, k)
    tl.store(out_ptr + ((NUM_KV_HEADS + kv_head) * num_blocks + block) * (BLOCK_SIZE * HEAD_DIM) + offsets, v)


@triton.jit
def attend_contiguous(
    state: tl.tuple,
    q: tl.tensor,
    kv: tl.tuple,
    scale: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    query_positions: tl.tensor,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Adds the keys at positions `start` to `end` to the softmax state."""
    row_max, row_sum, acc, unused_tail = state
    kv_desc, k_offset, v_offset = kv
    for first in range(start, end, BLOCK_N):
        k = kv_desc.load([k_offset + first, 0])  # [BLOCK_N, HEAD_DIM]
        qk = tl.dot(q, tl.trans(k), input_precision="ieee")
        p, alpha, row_max, row_sum = softmax_step(
            qk,
            row_max,
            row_sum,
            scale,
            first + tl.arange(0, BLOCK_N),
            query_positions,
            SOFTCAP,
            MASKED,
            WINDOW,
        )
        v = kv_desc.load([v_offset + first, 0])
        acc = tl.dot(p.to(v.dtype), v, acc * alpha, input_precision="ieee")
    return row_max, row_sum, acc, unused_tail


@triton.jit(do_not_specialize=["num_tiles", "num_keys", "heads_together"])
def attention_prefill_tma(
    tiles_ptr: tl.tensor,
    q_ptr: tl.tensor,
    kv_desc: tl.tensor_descriptor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    num_tiles: tl.tensor,
    num_keys: tl.tensor,
    heads_together: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """One program attends one tile of one KV head's packed queries to all the keys that they can see.

    Programs go through all tiles for `heads_together` KV heads, whose keys fit in L2, before the next ones.
    """
    program = tl.program_id(0)
    kv_head = program // (num_tiles * heads_together) * heads_together + program % heads_together
    tile_ptr = tiles_ptr + program // heads_together % num_tiles * TILE_COLUMNS
    index, mask, positions, first, last = locate_queries(tile_ptr, kv_head, NUM_HEADS, NUM_KV_HEADS, BLOCK_M)
    q = load_rows(q_ptr + index * HEAD_DIM, HEAD_DIM, HEAD_DIM)  # [BLOCK_M, HEAD_DIM]
    k_offset = kv_head * num_keys + tl.load(tile_ptr + KEY_OFFSET)
    kv = (kv_desc, k_offset, k_offset + NUM_KV_HEADS * num_keys)
    start, unmasked, diagonal = key_ranges(first, last, BLOCK_N, WINDOW)
    state = init_softmax(BLOCK_M, HEAD_DIM, 1)
    if WINDOW > 0:
        edge_end = tl.minimum(unmasked, last + 1)
        state = attend_contiguous(
            state, q, kv, scale, start, edge_end, positions, SOFTCAP, BLOCK_N, True, WINDOW
        )
    state = attend_contiguous(state, q, kv, scale, unmasked, diagonal, positions, SOFTCAP, BLOCK_N, False, 0)
    state = attend_contiguous(state, q, kv, scale, diagonal, last + 1, positions, SOFTCAP, BLOCK_N, True, 0)
    store_output(out_ptr, index, mask, state, HEAD_DIM)


class TmaPrefill:
    """For one cache group, whose head size must be a power of two."""

    def __init__(self, gpu: Gpu, spec: CacheSpec, config: LaunchConfig) -> None:
        self._gpu, self._spec, self._config = gpu, spec, config

    def plan(self, batch: Batch, block_tables: BlockTables) -> tuple[Ints, Ints] | None:
        """The table of tiles and the gather table; or None if the paged kernel suits the batch better."""
        spec, block_n, block_size = self._spec, self._config.block_n, BLOCK_SIZE.value
        prefills = slice(batch.num_decodes, None)
        seq_lens, context_lens = batch.seq_lens[prefills], batch.context_lens[prefills]
        first_blocks = np.maximum(context_lens - spec.window + 1, 0) // block_size * bool(spec.window)
        num_keys = seq_lens - first_blocks * block_size
        # The last tile may run past the end. With a window, tiles start at any position, so by a whole tile.
        num_blocks = (-(-num_keys // block_n) + bool(spec.window)) * (block_n // block_size)
        queries_per_key = np.average(batch.query_lens[prefills], weights=num_keys)
        if (
            queries_per_key < MIN_QUERIES_PER_KEY
            or int(num_blocks.sum()) * spec.block_bytes > MAX_GATHER_BYTES
        ):
            return None
        owners, indices = expand_counts(num_blocks)
        first_positions = (first_blocks[owners] + indices) * block_size
        read = np.minimum(first_positions, seq_lens[owners] - 1)
        source_blocks = block_tables.slots(owners + batch.num_decodes, read) // block_size
        gather = np.stack([source_blocks, seq_lens[owners] - first_positions], 1, dtype=np.int32)
        key_offsets = (exclusive_cumsum(num_blocks) - first_blocks) * block_size
        return plan_tiles(batch, spec.heads, self._config.block_m, key_offsets), gather

    def run(self, *, tiles: Tensor, gather: Tensor, q: Tensor, cache: Tensor, out: Tensor) -> None:
        heads, config, num_keys = self._spec.heads, self._config, len(gather) * BLOCK_SIZE.value
        kv = cache.new_empty(2 * heads.num_kv_heads * num_keys, heads.head_dim)
        self._gpu.launch(
            attention_gather_kv,
            len(gather) * heads.num_kv_heads,
            gather_ptr=gather,
            k_cache_ptr=cache[0],
            v_cache_ptr=cache[1],
            out_ptr=kv,
            num_blocks=len(gather),
            NUM_KV_HEADS=heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
        )
        self._gpu.launch(
            attention_prefill_tma,
            len(tiles) * heads.num_kv_heads,
            config,
            tiles_ptr=tiles,
            q_ptr=q,
            kv_desc=TensorDescriptor.from_tensor(kv, [config.block_n, heads.head_dim]),
            out_ptr=out,
            scale=heads.scale,
            num_tiles=len(tiles),
            num_keys=num_keys,
            heads_together=heads.num_kv_heads if kv.nbytes <= L2_BYTES else 1,
            NUM_HEADS=heads.num_heads,
            NUM_KV_HEADS=heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
            SOFTCAP=heads.softcap,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            WINDOW=self._spec.window,
        )
