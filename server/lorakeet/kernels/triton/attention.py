"""Paged attention: one kernel for sequences that add many tokens, and one for those that add one.

A key has SIZE numbers, and a value VALUE: as many, or fewer where it is the start of its key. They go in one
tile of WIDTH, and what is left in one of TAIL: 576 is 512 + 64, and 96 is 64 + 32. Tiles that a size does not
fill are masked; those that it fills pay nothing for that.
"""

import triton
import triton.language as tl

from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.rotary import BLOCK_SIZE

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_columns(lines: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, WIDTH)[None, :]
    if SIZE == WIDTH:
        return tl.load(lines[:, None] + column)
    else:  # noqa: RET505
        return tl.load(lines[:, None] + column, column < SIZE, other=0.0)


@triton.jit
def load_queries(
    queries: tl.tensor,
    tails: tl.tensor,
    index: tl.tensor,
    SIZE: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    MAIN: tl.constexpr = min(VALUE, WIDTH)
    main = load_columns(queries + index * VALUE, MAIN, WIDTH)
    if SIZE > VALUE:
        return main, load_columns(tails + index * (SIZE - VALUE), SIZE - VALUE, TAIL)
    elif SIZE > MAIN:  # noqa: RET505
        return main, load_columns(queries + MAIN + index * SIZE, SIZE - MAIN, TAIL)
    else:
        return main, tl.zeros((main.shape[0], TAIL), main.dtype)


@triton.jit
def fold_keys(
    state: tl.tuple,
    q: tl.tuple,
    source: tl.tuple,
    begin: tl.tensor,
    end: tl.tensor,
    last_visible: tl.tensor,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE: tl.constexpr,
    CAP: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Folds the keys from `begin` to `end` into a running softmax: its peak, mass and sums of values."""
    row_max, row_sum, acc, acc_tail = state
    WIDTH: tl.constexpr = q[0].shape[1]
    TAIL: tl.constexpr = q[1].shape[1]
    MAIN: tl.constexpr = min(VALUE, WIDTH)
    keys, values, pages, scale = source
    for start in range(begin, end, KEYS):
        position = start + tl.arange(0, KEYS)
        # Past the end, read the last token again: stale memory might hold a NaN, which no weight hides.
        held = tl.minimum(position, end - 1) if MASKED else position
        offsets = (
            tl.load(pages + held // BLOCK_SIZE).to(tl.int64) * (KV * BLOCK_SIZE) + held % BLOCK_SIZE
        ) * SIZE
        k = load_columns(keys + offsets, MAIN, WIDTH)
        v = load_columns(values + offsets, MAIN, WIDTH) if SIZE == VALUE else k
        scores = tl.dot(q[0], tl.trans(k), input_precision="ieee")
        if SIZE > MAIN:
            tail = load_columns(keys + MAIN + offsets, SIZE - MAIN, TAIL)
            scores = tl.dot(q[1], tl.trans(tail), scores, input_precision="ieee")
        if CAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1) * (CAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if MASKED:
            visible = position[None, :] <= last_visible
            if WINDOW > 0:
                visible &= position[None, :] > last_visible - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(row_max - new_max)
        acc = tl.dot(weights.to(v.dtype), v, acc * alpha[:, None], input_precision="ieee")
        if VALUE > MAIN:
            tail = load_columns(values + MAIN + offsets, VALUE - MAIN, TAIL)
            acc_tail = tl.dot(weights.to(v.dtype), tail, acc_tail * alpha[:, None], input_precision="ieee")
        row_sum = row_sum * alpha + tl.sum(weights, 1)
        row_max = new_max
    return row_max, row_sum, acc, acc_tail


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    return (
        tl.full((ROWS,), -1e30, tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.zeros((ROWS, WIDTH), tl.float32),
        tl.zeros((ROWS, TAIL), tl.float32),
    )


@triton.jit
def store_mean(
    out: tl.tensor, index: tl.tensor, present: tl.tensor, state: tl.tuple, VALUE: tl.constexpr
) -> None:
    _, row_sum, acc, acc_tail = state
    lines, column = out + index[:, None] * VALUE, tl.arange(0, acc.shape[1])[None, :]
    tl.store(lines + column, acc / row_sum[:, None], present[:, None] & (column < VALUE))
    if acc.shape[1] < VALUE:
        further = acc.shape[1] + tl.arange(0, acc_tail.shape[1])[None, :]
        tl.store(lines + further, acc_tail / row_sum[:, None], present[:, None] & (further < VALUE))


@triton.jit
def attention_prefill(
    tiles: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    tails: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """One program takes one query head of up to ROWS rows of one sequence, over all that they can see."""
    head = tl.program_id(0) % QUERIES
    tile = tiles + tl.program_id(0) // QUERIES * 4
    first_row, count, position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    row = tl.minimum(tl.arange(0, ROWS), count - 1)
    index = (first_row + row).to(tl.int64) * QUERIES + head
    q = load_queries(queries, tails, index, SIZE, VALUE, WIDTH, TAIL)
    shift = head // (QUERIES // KV) * BLOCK_SIZE * SIZE
    source = (keys + shift, values + shift, pages + tl.load(tile + 3), scale)
    state = empty_softmax(ROWS, WIDTH, TAIL)
    if WINDOW > 0:
        begin = tl.maximum(position - WINDOW + 1, 0) // KEYS * KEYS
    else:
        # Keys before the tile's first row are visible to all of its rows, and need no mask.
        begin = position // KEYS * KEYS
        state = fold_keys(state, q, source, 0, begin, 0, KV, SIZE, VALUE, CAP, KEYS, False, 0)
    end, last = position + count, position + row[:, None]
    state = fold_keys(state, q, source, begin, end, last, KV, SIZE, VALUE, CAP, KEYS, True, WINDOW)
    store_mean(out, index, tl.arange(0, ROWS) < count, state, VALUE)


@triton.jit
def attention_decode(
    pieces: tl.tensor,
    partial: tl.tensor,
    partial_lse: tl.tensor,
    arrivals: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    tails: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAIL: tl.constexpr,
    CAP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    GROUP: tl.constexpr,
    MERGED_ROWS: tl.constexpr,
    MERGED_PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one piece of one sequence, for GROUP query heads that share one KV head.

    The last piece of a sequence to end merges them all, in their own order, so the bits do not depend on
    which one that is. `arrivals` counts the pieces that have ended, and is left at zero.
    """
    pdl_launch_dependents(PDL)
    GROUPS: tl.constexpr = QUERIES // GROUP
    number, group = tl.program_id(0) // GROUPS, tl.program_id(0) % GROUPS
    piece = pieces + number * 8
    row, first_page, begin, end = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
    first, siblings = tl.load(piece + 4), tl.load(piece + 5)
    pdl_wait(PDL)
    if siblings == 0:
        return
    member, present = group * GROUP + tl.minimum(tl.arange(0, ROWS), GROUP - 1), tl.arange(0, ROWS) < GROUP
    q = load_queries(queries, tails, row * QUERIES + member, SIZE, VALUE, WIDTH, TAIL)
    shift = group // (GROUPS // KV) * BLOCK_SIZE * SIZE
    source = (keys + shift, values + shift, pages + first_page, scale)
    state = empty_softmax(ROWS, WIDTH, TAIL)
    state = fold_keys(state, q, source, begin, end, end - 1, KV, SIZE, VALUE, CAP, KEYS, True, 0)
    if siblings == 1:
        store_mean(out, row * QUERIES + member, present, state, VALUE)
        return
    store_mean(partial, number * QUERIES + member, present, state, VALUE)
    tl.store(partial_lse + number * QUERIES + member, state[0] + tl.log2(state[1]), present)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + row * GROUPS + group, 1) == siblings - 1:
        tl.store(arrivals + row * GROUPS + group, 0)
        eldest = first * QUERIES + group * GROUP
        merge_pieces(
            partial + eldest * VALUE, partial_lse + eldest, out + (row * QUERIES + group * GROUP) * VALUE,
            siblings, QUERIES, GROUP, VALUE, WIDTH, MERGED_ROWS, MERGED_PIECES,
        )  # fmt: skip


@triton.jit
def merge_pieces(
    partial: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Averages the pieces' results by their masses (logarithms). Others wrote them, so L1 is bypassed."""
    member, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    row_max, row_sum, acc, unused = empty_softmax(ROWS, WIDTH, 1)
    for start in range(0, count, PIECES):
        piece = start + tl.arange(0, PIECES)[:, None]
        place = piece * QUERIES + member[None, :]
        present = (piece < count) & (member[None, :] < GROUP)
        lses = tl.load(partial_lse + place, present, other=-1e30, cache_modifier=".cg")
        results = tl.load(
            partial + place[:, :, None] * VALUE + column[None, None, :],
            present[:, :, None] & (column[None, None, :] < VALUE),
            other=0.0,
            cache_modifier=".cg",
        )
        new_max = tl.maximum(row_max, tl.max(lses, 0))
        weights = tl.exp2(lses - new_max[None, :])
        alpha = tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + tl.sum(results * weights[:, :, None], 0)
        row_sum = row_sum * alpha + tl.sum(weights, 0)
        row_max = new_max
    store_mean(out, member, member < GROUP, (row_max, row_sum, acc, unused), VALUE)
