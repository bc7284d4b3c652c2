"""The building blocks that the attention kernels share: loading heads, and the online softmax.

A key has HEAD_DIM elements, and a value V_DIM: the same, or fewer in MLA, where it is the start of its key.
Triton's tiles are powers of two, so a head is loaded as a main tile of BLOCK_D and a tail tile of BLOCK_TAIL:
576 is 512 + 64, and 96 is 64 + 32. Only a tile that the head does not fill is masked.

The softmax state is the tuple (row_max, row_sum, acc, acc_tail). Scores are kept in base 2.
"""

from typing import Any

import triton
import triton.language as tl

from lorakeet.kernels import kv_cache
from lorakeet.kernels.triton.quantized.fp8 import from_fp8

BLOCK_SIZE = tl.constexpr(kv_cache.BLOCK_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)


def head_size_class(heads: kv_cache.AttentionHeads) -> int:
    """Heads of one class share a launch config."""
    return next((size for size in (96, 128, 256) if heads.head_dim <= size), 576 if heads.latent_dim else 512)


def head_arguments(heads: kv_cache.AttentionHeads, block_d: int) -> dict[str, Any]:
    """The paged kernels' arguments that describe the heads."""
    return {
        "scale": heads.scale,
        "NUM_HEADS": heads.num_heads,
        "NUM_KV_HEADS": heads.num_kv_heads,
        "HEAD_DIM": heads.head_dim,
        "V_DIM": heads.v_head_dim,
        "BLOCK_D": block_d,
        "BLOCK_TAIL": triton.next_power_of_2(max(heads.head_dim - min(heads.v_head_dim, block_d), 16)),
        "SOFTCAP": heads.softcap,
    }


@triton.jit
def load_rows(row_ptrs: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK]: SIZE elements at each pointer, padded with zeros."""
    column = tl.arange(0, BLOCK)[None, :]
    if SIZE == BLOCK:
        return tl.load(row_ptrs[:, None] + column)
    else:  # noqa: RET505
        return tl.load(row_ptrs[:, None] + column, column < SIZE, other=0.0)


@triton.jit
def load_cached(
    row_ptrs: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """`load_rows` of keys or values. Those of an FP8 cache are widened to the queries' dtype."""
    return from_fp8(load_rows(row_ptrs, SIZE, BLOCK), dtype)


@triton.jit
def load_queries(
    q_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    index: tl.tensor,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> tl.tuple:
    """The main and the tail tile of the heads at `index`. In MLA the tail is a tensor of its own."""
    MAIN: tl.constexpr = min(V_DIM, BLOCK_D)
    main = load_rows(q_ptr + index * V_DIM, MAIN, BLOCK_D)
    if HEAD_DIM > V_DIM:
        return main, load_rows(q_rope_ptr + index * (HEAD_DIM - V_DIM), HEAD_DIM - V_DIM, BLOCK_TAIL)
    elif HEAD_DIM > MAIN:  # noqa: RET505
        return main, load_rows(q_ptr + MAIN + index * HEAD_DIM, HEAD_DIM - MAIN, BLOCK_TAIL)
    else:
        return main, tl.zeros((main.shape[0], BLOCK_TAIL), main.dtype)


@triton.jit
def init_softmax(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr) -> tl.tuple:
    return (
        tl.full((BLOCK_M,), -1e30, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_D), tl.float32),
        tl.zeros((BLOCK_M, BLOCK_TAIL), tl.float32),
    )


@triton.jit
def start_at_sinks(state: tl.tuple, sink_ptrs: tl.tensor, enabled: tl.tensor) -> tl.tuple:
    """For a state that has seen no key. A sink is a first key, with a given score and a value of 0."""
    row_max, row_sum, acc, acc_tail = state
    sinks = tl.load(sink_ptrs) * LOG2_E
    return tl.where(enabled, sinks, row_max), tl.where(enabled, 1.0, row_sum), acc, acc_tail


@triton.jit
def softmax_step(
    qk: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scale: tl.tensor,
    key_positions: tl.tensor,
    query_positions: tl.tensor,
    SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Returns the unnormalized probabilities, the factor for `acc`, and the new row_max and row_sum."""
    if SOFTCAP > 0:
        qk = 2 * tl.sigmoid(qk * (2 * scale / SOFTCAP)) - 1
        factor = SOFTCAP * LOG2_E
    else:
        factor = scale * LOG2_E
    if MASKED:
        visible = key_positions[None, :] <= query_positions
        if WINDOW > 0:
            visible &= key_positions[None, :] > query_positions - WINDOW
        qk = tl.where(visible, qk, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(qk, 1) * factor)
    p = tl.exp2(qk * factor - new_max[:, None])
    alpha = tl.exp2(row_max - new_max)
    return p, alpha, new_max, row_sum * alpha + tl.sum(p, 1)


@triton.jit
def attend_paged(
    state: tl.tuple,
    q: tl.tuple,
    kv: tl.tuple,
    scale: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    query_positions: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Adds the keys at positions `start` to `end` to the softmax state, through a block table.

    If `acc` is narrower than the queries, it takes that many elements of each value.
    """
    row_max, row_sum, acc, acc_tail = state
    k_ptr, v_ptr, block_table_ptr = kv
    BLOCK_D: tl.constexpr = q[0].shape[1]
    BLOCK_TAIL: tl.constexpr = q[1].shape[1]
    BLOCK_V: tl.constexpr = acc.shape[1]
    MAIN: tl.constexpr = min(V_DIM, BLOCK_D)
    dtype: tl.constexpr = q[0].dtype
    for first in range(start, end, BLOCK_N):
        positions = first + tl.arange(0, BLOCK_N)
        # Past the end, the last token is read again: unwritten memory may hold a NaN, and 0 * NaN is NaN.
        read = tl.minimum(positions, end - 1) if MASKED else positions
        blocks = tl.load(block_table_ptr + read // BLOCK_SIZE).to(tl.int64)  # [BLOCK_N]
        offsets = (blocks * (NUM_KV_HEADS * BLOCK_SIZE) + read % BLOCK_SIZE) * HEAD_DIM
        k = load_cached(k_ptr + offsets, MAIN, BLOCK_D, dtype)  # [BLOCK_N, BLOCK_D]
        v = load_cached(v_ptr + offsets, min(MAIN, BLOCK_V), BLOCK_V, dtype) if HEAD_DIM == V_DIM else k
        qk = tl.dot(q[0], tl.trans(k), input_precision="ieee")
        if HEAD_DIM > MAIN:
            k_tail = load_cached(k_ptr + MAIN + offsets, HEAD_DIM - MAIN, BLOCK_TAIL, dtype)
            qk = tl.dot(q[1], tl.trans(k_tail), qk, input_precision="ieee")
        p, alpha, row_max, row_sum = softmax_step(
            qk, row_max, row_sum, scale, positions, query_positions, SOFTCAP, MASKED, WINDOW
        )
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
        if V_DIM > MAIN:
            v_tail = load_cached(v_ptr + MAIN + offsets, V_DIM - MAIN, BLOCK_TAIL, dtype)
            acc_tail = tl.dot(p.to(v.dtype), v_tail, acc_tail * alpha[:, None], input_precision="ieee")
    return row_max, row_sum, acc, acc_tail


@triton.jit
def store_output(
    out_ptr: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    state: tl.tuple,
    V_DIM: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Stores acc / row_sum in rows `index` of [rows, V_DIM]. If GATED, it multiplies what is there."""
    _, row_sum, acc, acc_tail = state
    row_ptrs, column = out_ptr + index[:, None] * V_DIM, tl.arange(0, acc.shape[1])[None, :]
    inverse = (1 / row_sum)[:, None]
    if GATED:
        acc *= tl.load(row_ptrs + column, mask[:, None] & (column < V_DIM))
    tl.store(row_ptrs + column, acc * inverse, mask[:, None] & (column < V_DIM))
    if acc.shape[1] < V_DIM:
        tail_column = acc.shape[1] + tl.arange(0, acc_tail.shape[1])[None, :]
        if GATED:
            acc_tail *= tl.load(row_ptrs + tail_column, mask[:, None] & (tail_column < V_DIM))
        tl.store(row_ptrs + tail_column, acc_tail * inverse, mask[:, None] & (tail_column < V_DIM))
