"""Paged prefill attention, and the tiling of queries that it shares with the Hopper kernel.

The query heads that share a KV head are packed into the rows of a tile (GQA packing): packed row r of a
sequence is head r % group_size of its token r // group_size. A tile then spans fewer tokens, so less of the
work on the causal diagonal is masked away.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.batch import Batch, Ints, expand_counts
from lorakeet.kernels.kv_cache import AttentionHeads, CacheSpec
from lorakeet.kernels.triton.attention_tiles import (
    BLOCK_SIZE,
    attend_paged,
    head_arguments,
    head_size_class,
    init_softmax,
    load_queries,
    start_at_sinks,
    store_output,
)
from lorakeet.kernels.triton.gpu import Gpu

# The columns of the table of tiles.
QUERY_START, CONTEXT_LEN, FIRST_PACKED_ROW, NUM_PACKED_ROWS, TABLE_OFFSET, TILE_COLUMNS = map(
    tl.constexpr, range(6)
)


def plan_tiles(batch: Batch, heads: AttentionHeads, block_m: int, table_offsets: Ints) -> Ints:
    """The table of tiles, longest first."""
    prefills, group_size = slice(batch.num_decodes, None), heads.num_heads // heads.num_kv_heads
    packed_rows = batch.query_lens[prefills] * group_size
    owners, indices = expand_counts(-(-packed_rows // block_m))
    first_rows, context_lens = indices * block_m, batch.context_lens[prefills][owners]
    num_rows = np.minimum(packed_rows[owners] - first_rows, block_m)
    columns = [
        batch.query_starts[prefills][owners],
        context_lens,
        first_rows,
        num_rows,
        table_offsets[prefills][owners],
    ]
    tiles: Ints = np.stack(columns, 1, dtype=np.int32)
    return tiles[np.argsort(-(context_lens + first_rows // group_size), kind="stable")]


@triton.jit
def locate_queries(
    tile_ptr: tl.tensor,
    kv_head: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile's rows: their indices in [rows * heads], mask and positions, and the first and last position."""
    GROUP_SIZE: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    first_row, num_rows = tl.load(tile_ptr + FIRST_PACKED_ROW), tl.load(tile_ptr + NUM_PACKED_ROWS)
    context_len = tl.load(tile_ptr + CONTEXT_LEN)
    packed = first_row + tl.minimum(tl.arange(0, BLOCK_M), num_rows - 1)
    token = (tl.load(tile_ptr + QUERY_START) + packed // GROUP_SIZE).to(tl.int64)
    return (
        token * NUM_HEADS + kv_head * GROUP_SIZE + packed % GROUP_SIZE,
        tl.arange(0, BLOCK_M) < num_rows,
        (context_len + packed // GROUP_SIZE)[:, None],
        context_len + first_row // GROUP_SIZE,
        context_len + (first_row + num_rows - 1) // GROUP_SIZE,
    )


@triton.jit
def key_ranges(first: tl.tensor, last: tl.tensor, BLOCK_N: tl.constexpr, WINDOW: tl.constexpr) -> tl.tuple:
    """Splits the keys of the queries at positions `first` to `last` into three ranges, by three starts.

    The first range is at the edge of the sliding window, and the last on the diagonal. The one between them
    is visible to every query, and needs no mask.
    """
    if WINDOW > 0:
        start = tl.maximum(first - WINDOW + 1, 0)
        unmasked = start + tl.cdiv(tl.maximum(last - WINDOW + 1, 0) - start, BLOCK_N) * BLOCK_N
        return start, unmasked, unmasked + tl.maximum(first - unmasked, 0) // BLOCK_N * BLOCK_N
    else:  # noqa: RET505
        return 0, 0, first // BLOCK_N * BLOCK_N


@triton.jit
def attention_prefill(
    tiles_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    q_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr,
    GATED: tl.constexpr,
    V_SLICES: tl.constexpr,
) -> None:
    """One program attends one tile of one KV head's packed queries to all the keys that they can see.

    Where the tile's output would not fit in its registers, V_SLICES programs each compute all the scores and
    a slice of the output.
    """
    item, v_slice = tl.program_id(0) // V_SLICES, tl.program_id(0) % V_SLICES
    kv_head = item % NUM_KV_HEADS
    tile_ptr = tiles_ptr + item // NUM_KV_HEADS * TILE_COLUMNS
    index, mask, positions, first, last = locate_queries(tile_ptr, kv_head, NUM_HEADS, NUM_KV_HEADS, BLOCK_M)
    q = load_queries(q_ptr, q_rope_ptr, index, HEAD_DIM, V_DIM, BLOCK_D, BLOCK_TAIL)
    kv_head_offset = kv_head * BLOCK_SIZE * HEAD_DIM
    block_table_ptr = block_tables_ptr + tl.load(tile_ptr + TABLE_OFFSET)
    v_cache_ptr += v_slice * (V_DIM // V_SLICES)
    kv = (k_cache_ptr + kv_head_offset, v_cache_ptr + kv_head_offset, block_table_ptr)
    start, unmasked, diagonal = key_ranges(first, last, BLOCK_N, WINDOW)
    state = init_softmax(BLOCK_M, BLOCK_D // V_SLICES, BLOCK_TAIL)
    if sinks_ptr is not None:
        state = start_at_sinks(state, sinks_ptr + index % NUM_HEADS, True)
    if WINDOW > 0:
        state = attend_paged(
            state, q, kv, scale, start, tl.minimum(unmasked, last + 1), positions,
            NUM_KV_HEADS, HEAD_DIM, V_DIM, SOFTCAP, BLOCK_N, MASKED=True, WINDOW=WINDOW,
        )  # fmt: skip
    state = attend_paged(
        state, q, kv, scale, unmasked, diagonal, positions,
        NUM_KV_HEADS, HEAD_DIM, V_DIM, SOFTCAP, BLOCK_N, MASKED=False, WINDOW=0,
    )  # fmt: skip
    state = attend_paged(
        state, q, kv, scale, diagonal, last + 1, positions,
        NUM_KV_HEADS, HEAD_DIM, V_DIM, SOFTCAP, BLOCK_N, MASKED=True, WINDOW=0,
    )  # fmt: skip
    store_output(out_ptr, index * V_SLICES + v_slice, mask, state, V_DIM // V_SLICES, GATED)


class PagedPrefill:
    """For one cache group. It serves every head size, on every GPU."""

    def __init__(self, gpu: Gpu, spec: CacheSpec, dtype: torch.dtype) -> None:
        self._gpu, self._heads = gpu, (heads := spec.heads)
        self._config = config = gpu.config(f"prefill/{head_size_class(heads)}").for_dtype(
            dtype.itemsize, "block_m", "block_n"
        )
        block_d = triton.next_power_of_2(max(heads.v_head_dim, 16))
        # Prefill is compute-bound and pays for padding, so a head of 80 or 96 is a main tile and a tail.
        # With an FP8 cache, the code that Triton makes for such a tail reads out of bounds on Hopper.
        if not heads.latent_dim and spec.dtype.itemsize > 1 and 64 < heads.head_dim <= block_d * 3 // 4:
            block_d //= 2
        self._v_slices = max(512 // config.block_k, 1) if heads.head_dim == heads.v_head_dim == 512 else 1
        tiling = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "WINDOW": spec.window}
        self._arguments = head_arguments(heads, block_d) | tiling

    def plan(self, batch: Batch, table_offsets: Ints) -> Ints:
        return plan_tiles(batch, self._heads, self._config.block_m, table_offsets)

    def run(
        self,
        *,
        tiles: Tensor,
        block_tables: Tensor,
        q: Tensor,
        q_rope: Tensor | None,
        cache: Tensor,
        out: Tensor,
        sinks: Tensor | None,
        gated: bool,
    ) -> None:
        self._gpu.launch(
            attention_prefill,
            len(tiles) * self._heads.num_kv_heads * self._v_slices,
            self._config,
            tiles_ptr=tiles,
            block_tables_ptr=block_tables,
            q_ptr=q,
            q_rope_ptr=q_rope,
            k_cache_ptr=cache[0],
            v_cache_ptr=cache[-1],
            out_ptr=out,
            sinks_ptr=sinks,
            GATED=gated,
            V_SLICES=self._v_slices,
            **self._arguments,
        )
