"""Paged decode attention with split-KV (flash-decoding), and the host code that chooses the splits."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.batch import Batch, Ints, exclusive_cumsum, expand_counts
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.quantized import FP8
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
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait, prefetch_l2

# The columns of the table of splits. A row of zeros is a graph's padding.
ROW, TABLE_OFFSET, START, END, FIRST_SPLIT, NUM_SPLITS, SPLIT_COLUMNS = map(tl.constexpr, range(7))

_MAX_PREFETCH_ROWS = 4
"""Only in a batch this small does prefetching the first keys gain more than it costs."""
_MERGE_TILE_ELEMENTS = 8192
_MIN_BALANCED_KEYS = 512
"""A sequence is not cut shorter than this only to balance the batch."""


@triton.jit(do_not_specialize=["prefetch"])
def attention_decode(
    splits_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    q_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partial_out_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    scale: tl.tensor,
    prefetch: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
    SOFTCAP: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    MERGE_HEADS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program attends one split of one sequence's keys, for GROUP_SIZE query heads that share a KV head.

    The last of a sequence's splits to finish merges them all. It does so in split order, so the bits do not
    depend on which one that is. The counter of finished splits is reset to zero for the next launch.
    """
    pdl_launch_dependents(PDL)
    NUM_GROUPS: tl.constexpr = NUM_HEADS // GROUP_SIZE
    split, group = tl.program_id(0) // NUM_GROUPS, tl.program_id(0) % NUM_GROUPS
    split_ptr = splits_ptr + split * SPLIT_COLUMNS
    row, table_offset = tl.load(split_ptr + ROW), tl.load(split_ptr + TABLE_OFFSET)
    start, end = tl.load(split_ptr + START), tl.load(split_ptr + END)
    first_split, num_splits = tl.load(split_ptr + FIRST_SPLIT), tl.load(split_ptr + NUM_SPLITS)
    kv_head_offset = group // (NUM_GROUPS // NUM_KV_HEADS) * BLOCK_SIZE * HEAD_DIM
    if PDL and HEAD_DIM % (16 if k_cache_ptr.dtype.element_ty == tl.uint8 else 8) == 0:
        if prefetch > 0:
            # The new token is not stored yet, but a prefetch only fills L2, which sees that store later.
            position = start + tl.arange(0, 2 * BLOCK_N)
            block = tl.load(block_tables_ptr + table_offset + position // BLOCK_SIZE, position < end, other=0)
            cache_row = block.to(tl.int64) * (NUM_KV_HEADS * BLOCK_SIZE) + position % BLOCK_SIZE
            offsets, sizes = kv_head_offset + cache_row * HEAD_DIM, tl.where(position < end, HEAD_DIM, 0)
            prefetch_l2(k_cache_ptr + offsets, sizes)
            prefetch_l2(v_cache_ptr + offsets, sizes)
    pdl_wait(PDL)
    if num_splits == 0:
        return
    first_head = group * GROUP_SIZE
    head = first_head + tl.minimum(tl.arange(0, BLOCK_M), GROUP_SIZE - 1)
    head_mask = tl.arange(0, BLOCK_M) < GROUP_SIZE
    q = load_queries(q_ptr, q_rope_ptr, row * NUM_HEADS + head, HEAD_DIM, V_DIM, BLOCK_D, BLOCK_TAIL)
    kv = (k_cache_ptr + kv_head_offset, v_cache_ptr + kv_head_offset, block_tables_ptr + table_offset)
    state = init_softmax(BLOCK_M, BLOCK_D, BLOCK_TAIL)
    if sinks_ptr is not None:
        state = start_at_sinks(state, sinks_ptr + head, split == first_split)
    state = attend_paged(
        state, q, kv, scale, start, end, end - 1,
        NUM_KV_HEADS, HEAD_DIM, V_DIM, SOFTCAP, BLOCK_N, MASKED=True, WINDOW=0,
    )  # fmt: skip
    if num_splits == 1:
        store_output(out_ptr, row * NUM_HEADS + head, head_mask, state, V_DIM, GATED)
        return
    store_output(partial_out_ptr, split * NUM_HEADS + head, head_mask, state, V_DIM, GATED=False)
    tl.store(partial_lse_ptr + split * NUM_HEADS + head, state[0] + tl.log2(state[1]), head_mask)
    tl.debug_barrier()
    counter_ptr = counters_ptr + row * NUM_GROUPS + group
    if tl.atomic_add(counter_ptr, 1) == num_splits - 1:
        tl.store(counter_ptr, 0)
        first = first_split * NUM_HEADS + first_head
        merge_splits(
            partial_out_ptr + first * V_DIM, partial_lse_ptr + first,
            out_ptr + (row * NUM_HEADS + first_head) * V_DIM, num_splits,
            NUM_HEADS, GROUP_SIZE, V_DIM, BLOCK_D, MERGE_HEADS, MERGE_SPLITS, GATED,
        )  # fmt: skip


@triton.jit
def merge_splits(
    partial_out_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_splits: tl.tensor,
    NUM_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Averages the splits' outputs by their log-sum-exps. Other SMs wrote them, so the loads bypass L1."""
    head, column = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_D)
    row_max, row_sum, acc, unused_tail = init_softmax(BLOCK_HEADS, BLOCK_D, 1)
    for first in range(0, num_splits, BLOCK_SPLITS):
        split = first + tl.arange(0, BLOCK_SPLITS)[:, None]
        index = split * NUM_HEADS + head[None, :]
        mask = (split < num_splits) & (head[None, :] < GROUP_SIZE)
        lse = tl.load(partial_lse_ptr + index, mask, other=-1e30, cache_modifier=".cg")  # [splits, heads]
        outputs = tl.load(  # [splits, heads, BLOCK_D]
            partial_out_ptr + index[:, :, None] * V_DIM + column[None, None, :],
            mask[:, :, None] & (column[None, None, :] < V_DIM),
            other=0.0,
            cache_modifier=".cg",
        )
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        weights = tl.exp2(lse - new_max[None, :])
        alpha = tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + tl.sum(outputs * weights[:, :, None], 0)
        row_sum = row_sum * alpha + tl.sum(weights, 0)
        row_max = new_max
    store_output(out_ptr, head, head < GROUP_SIZE, (row_max, row_sum, acc, unused_tail), V_DIM, GATED)


class DecodeAttention:
    """For one cache group."""

    def __init__(
        self, gpu: Gpu, spec: CacheSpec, dtype: torch.dtype, max_num_seqs: int, device: torch.device
    ) -> None:
        heads = spec.heads
        self._gpu, self._window = gpu, spec.window
        size = head_size_class(heads)
        tuned = gpu.configs.get(f"decode_fp8/{size}") if spec.dtype == FP8 else None
        self._config = config = (tuned or gpu.config(f"decode/{size}")).for_dtype(
            dtype.itemsize, "block_m", "block_n"
        )
        heads_per_kv = heads.num_heads // heads.num_kv_heads
        group_size = max(size for size in range(1, config.block_m + 1) if heads_per_kv % size == 0)
        self._num_groups = heads.num_heads // group_size
        self._splits_to_fill_gpu: int = triton.cdiv(gpu.num_programs(config), self._num_groups)
        # Decode is memory-bound, so padding a head to one tile costs it little.
        block_d, merge_heads = (
            triton.next_power_of_2(max(heads.v_head_dim, 16)),
            triton.next_power_of_2(group_size),
        )
        self._merge_splits = max(_MERGE_TILE_ELEMENTS // (merge_heads * block_d), 1)
        partials = (self.max_splits(max_num_seqs), heads.num_heads)
        self._arguments = head_arguments(heads, block_d) | {
            "partial_out_ptr": torch.empty(*partials, heads.v_head_dim, dtype=torch.float32, device=device),
            "partial_lse_ptr": torch.empty(partials, dtype=torch.float32, device=device),
            "counters_ptr": torch.zeros(max_num_seqs, self._num_groups, dtype=torch.int32, device=device),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "GROUP_SIZE": group_size,
            "MERGE_HEADS": merge_heads,
            "MERGE_SPLITS": self._merge_splits,
        }

    def max_splits(self, num_decodes: int) -> int:
        return num_decodes + max(self._splits_to_fill_gpu, min(num_decodes, 2 * self._splits_to_fill_gpu))

    def plan(self, batch: Batch, table_offsets: Ints) -> Ints:
        """The table of splits, longest first, so that the kernel does not end on one long program."""
        seq_lens, block_n = batch.seq_lens[: batch.num_decodes], self._config.block_n
        first_keys = np.maximum(seq_lens - self._window, 0) if self._window else np.zeros_like(seq_lens)
        tiles = -((first_keys - seq_lens) // block_n)
        num_splits = self._count_splits(tiles)
        order = np.argsort(-tiles // num_splits, kind="stable")
        owners, indices = expand_counts(num_splits[order])
        rows = order[owners]
        starts, ends = (
            first_keys[rows] + tiles[rows] * index // num_splits[rows] * block_n
            for index in (indices, indices + 1)
        )
        first_splits = exclusive_cumsum(num_splits[order])[owners]
        columns = [
            rows,
            table_offsets[rows],
            starts,
            np.minimum(ends, seq_lens[rows]),
            first_splits,
            num_splits[rows],
        ]
        return np.stack(columns, 1, dtype=np.int32)

    def _count_splits(self, tiles: Ints) -> Ints:
        """For each sequence, given its tiles of keys. The total is at most `max_splits`."""
        total = max(int(tiles.sum()), 1)
        # A small batch is split until it fills the GPU.
        to_fill = tiles * self._splits_to_fill_gpu // total
        # In a large one, no split may be much longer than the mean, or take over half of the kernel's time.
        longest = max(
            -(-total * 5 // (4 * max(len(tiles), 1))),
            -(-total // (2 * self._splits_to_fill_gpu)),
            _MIN_BALANCED_KEYS // self._config.block_n,
        )
        to_balance = -(-tiles // longest)
        # Beyond this, merging the splits would take longer than computing them.
        limit = np.minimum(tiles, np.ceil(np.sqrt(tiles * self._merge_splits)))
        counts: Ints = np.minimum(np.maximum(to_fill, to_balance), limit).astype(np.int32)
        return counts

    def run(
        self,
        *,
        splits: Tensor,
        block_tables: Tensor,
        q: Tensor,
        q_rope: Tensor | None,
        cache: Tensor,
        out: Tensor,
        sinks: Tensor | None,
        gated: bool,
    ) -> None:
        self._gpu.launch(
            attention_decode,
            len(splits) * self._num_groups,
            self._config,
            splits_ptr=splits,
            block_tables_ptr=block_tables,
            q_ptr=q,
            q_rope_ptr=q_rope,
            k_cache_ptr=cache[0],
            v_cache_ptr=cache[-1],
            out_ptr=out,
            sinks_ptr=sinks,
            GATED=gated,
            prefetch=int(len(q) <= _MAX_PREFETCH_ROWS),
            **self._arguments,
        )
