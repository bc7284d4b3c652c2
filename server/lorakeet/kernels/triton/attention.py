"""Paged attention: one kernel for sequences that add many tokens, and one for those that add one."""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Heads
from lorakeet.kernels.batch import PAGE, Batch, Ints, spread, starts
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.chain import admit_next, await_inputs
from lorakeet.kernels.triton.shapes import Shape

LOG2_E = math.log2(math.e)


@triton.jit
def fold_keys(
    state: tl.tuple,
    q: tl.tensor,
    last_visible: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Folds the keys from `begin` to `end` into a running softmax: its sum of values, peak and mass."""
    mixed, peak, mass = state
    column = tl.arange(0, q.shape[1])[None, :]
    for start in range(begin, end, KEYS):
        position = start + tl.arange(0, KEYS)
        # Past the end, read the last token again: stale memory might hold a NaN, which no weight hides.
        held = tl.minimum(position, end - 1) if MASKED else position
        page = tl.load(pages + held // PAGE).to(tl.int64)
        offsets = ((page * (KV * PAGE) + held % PAGE) * SIZE)[:, None] + column
        if q.shape[1] == SIZE:
            k = tl.load(keys + offsets)
            v = tl.load(values + offsets)
        else:
            k = tl.load(keys + offsets, column < SIZE, other=0.0)
            v = tl.load(values + offsets, column < SIZE, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if MASKED:
            scores = tl.where(position[None, :] <= last_visible, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        fade = tl.exp2(peak - higher)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        mass = mass * fade + tl.sum(weights, 1)
        peak = higher
    return mixed, peak, mass


@triton.jit
def empty_softmax(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return (
        tl.zeros((ROWS, WIDTH), tl.float32),
        tl.full((ROWS,), -1e30, tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )


@triton.jit
def attention_extend(
    tiles: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program takes one query head of up to ROWS rows of one sequence, over all that they can see."""
    head = tl.program_id(0) % QUERIES
    tile = tiles + tl.program_id(0) // QUERIES * 4
    first_row, count, position, first_page = (
        tl.load(tile),
        tl.load(tile + 1),
        tl.load(tile + 2),
        tl.load(tile + 3),
    )
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = ((first_row + row).to(tl.int64) * QUERIES + head) * SIZE + column
    inside = (row < count) & (column < SIZE)
    q = tl.load(queries + offsets, inside, other=0.0)
    shift = head // (QUERIES // KV) * PAGE * SIZE
    keys, values, pages = keys + shift, values + shift, pages + first_page
    # Keys before the tile's first row are visible to all of its rows, and need no mask.
    diagonal = position // KEYS * KEYS
    state = empty_softmax(ROWS, WIDTH)
    state = fold_keys(state, q, 0, keys, values, pages, 0, diagonal, scale, KV, SIZE, PAGE, KEYS, False)
    mixed, _, mass = fold_keys(
        state,
        q,
        position + row,
        keys,
        values,
        pages,
        diagonal,
        position + count,
        scale,
        KV,
        SIZE,
        PAGE,
        KEYS,
        True,
    )
    tl.store(out + offsets, mixed / mass[:, None], inside)


@triton.jit
def attention_decode(
    pieces: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    partial_mass: tl.tensor,
    arrivals: tl.tensor,
    scale: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MERGED_ROWS: tl.constexpr,
    MERGED_PIECES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes one piece of one sequence, for all the query heads that share one KV head.

    The last piece of a sequence to end merges them all, in their own order, so the bits do not depend on
    which one that is. `arrivals` counts the pieces that have ended, and is left at zero.
    """
    admit_next(CHAINED)
    GROUP: tl.constexpr = QUERIES // KV
    index, head = tl.program_id(0) // KV, tl.program_id(0) % KV
    piece = pieces + index * 8
    row, first_page, begin, end = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
    first, siblings = tl.load(piece + 4), tl.load(piece + 5)
    await_inputs(CHAINED)
    if siblings == 0:
        return
    member, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    origin = (row * QUERIES + head * GROUP) * SIZE
    offsets = member[:, None] * SIZE + column
    inside = (member[:, None] < GROUP) & (column < SIZE)
    q = tl.load(queries + origin + offsets, inside, other=0.0)
    keys, values, pages = keys + head * PAGE * SIZE, values + head * PAGE * SIZE, pages + first_page
    mixed, peak, mass = fold_keys(
        empty_softmax(ROWS, WIDTH),
        q,
        end - 1,
        keys,
        values,
        pages,
        begin,
        end,
        scale,
        KV,
        SIZE,
        PAGE,
        KEYS,
        True,
    )
    if siblings == 1:
        tl.store(out + origin + offsets, mixed / mass[:, None], inside)
        return
    mine = index * QUERIES + head * GROUP
    tl.store(partial + mine * SIZE + offsets, mixed / mass[:, None], inside)
    tl.store(partial_mass + mine + member, peak + tl.log2(mass), member < GROUP)
    tl.debug_barrier()
    if tl.atomic_add(arrivals + row * KV + head, 1) == siblings - 1:
        tl.store(arrivals + row * KV + head, 0)
        eldest = first * QUERIES + head * GROUP
        merge_pieces(
            partial + eldest * SIZE, partial_mass + eldest, out + origin, siblings,
            QUERIES, GROUP, SIZE, WIDTH, MERGED_ROWS, MERGED_PIECES,
        )  # fmt: skip


@triton.jit
def merge_pieces(
    partial: tl.tensor,
    partial_mass: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Averages the pieces' results by their masses (logarithms). Other programs wrote them: L1 is bypassed."""
    member, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    inside = (member[:, None] < GROUP) & (column[None, :] < SIZE)
    mixed, peak, mass = empty_softmax(ROWS, WIDTH)
    for start in range(0, count, PIECES):
        piece = start + tl.arange(0, PIECES)[:, None]
        place = piece * QUERIES + member[None, :]
        present = (piece < count) & (member[None, :] < GROUP)
        masses = tl.load(partial_mass + place, present, other=-1e30, cache_modifier=".cg")
        results = tl.load(
            partial + place[:, :, None] * SIZE + column[None, None, :],
            present[:, :, None] & inside[None, :, :],
            other=0.0,
            cache_modifier=".cg",
        )
        higher = tl.maximum(peak, tl.max(masses, 0))
        weights = tl.exp2(masses - higher[None, :])
        fade = tl.exp2(peak - higher)
        mixed = mixed * fade[:, None] + tl.sum(results * weights[:, :, None], 0)
        mass = mass * fade + tl.sum(weights, 0)
        peak = higher
    tl.store(out + member[:, None] * SIZE + column[None, :], mixed / mass[:, None], inside)


class PagedAttention:
    """Cuts a batch into the two kernels' work, and launches them."""

    def __init__(self, card: Card, heads: Heads, sequences: int, like: Tensor) -> None:
        self._card, self._heads = card, heads
        self._width = max(triton.next_power_of_2(heads.size), 16)
        self._extend = self._fitted(card.shape("extend"), like)
        self._decode = self._fitted(card.shape("decode"), like)
        self.spare_pieces = triton.cdiv(card.multiprocessors * self._decode.programs, heads.kv)
        """A batch has at most this many more pieces than decoding sequences."""
        most = sequences + self.spare_pieces
        self._partial = like.new_empty(most, heads.queries, heads.size).float()
        self._partial_mass = like.new_empty(most, heads.queries).float()
        self._arrivals = like.new_zeros(sequences, heads.kv).int()

    def _fitted(self, shape: Shape, like: Tensor) -> Shape:
        """Shapes are given for heads of 256 bytes. Larger heads take fewer at a time."""
        return shape.shrunk(max(self._width * like.element_size() // 256, 1), "rows", "columns")

    def extend_tiles(self, batch: Batch) -> Ints:
        """[tiles, 4]: first row, rows, first position, first page. The longest work comes first."""
        size = self._extend.rows
        owners, places = spread(-(-batch.counts[batch.decodes :] // size))
        owners, skipped = owners + batch.decodes, places * size
        positions = batch.cached[owners] + skipped
        counts = np.minimum(batch.counts[owners] - skipped, size)
        tiles = np.stack(
            [batch.first_rows[owners] + skipped, counts, positions, batch.first_pages[owners]], 1
        )
        return tiles[np.argsort(-positions, kind="stable")]

    def decode_pieces(self, batch: Batch) -> Ints:
        """[pieces, 8]: row, first page, begin, end, the sequence's first piece, its pieces.

        Each sequence gets its share of enough pieces to fill the card, by its length.
        """
        lengths, size = batch.lengths[: batch.decodes], self._decode.columns
        blocks = -(-lengths // size)
        shares = np.clip(blocks * self.spare_pieces // max(blocks.sum(), 1), 1, blocks).astype(np.int32)
        rows, places = spread(shares)
        begins = blocks[rows] * places // shares[rows] * size
        ends = np.minimum(blocks[rows] * (places + 1) // shares[rows] * size, lengths[rows])
        columns = [rows, batch.first_pages[rows], begins, ends, starts(shares)[rows], shares[rows]]
        return np.stack([*columns, rows, rows], 1)

    def attend(self, queries: Tensor, cache: Tensor, pages: Tensor, tiles: Tensor, pieces: Tensor) -> Tensor:
        heads = self._heads
        out = queries.new_empty(queries.shape)
        tensors = (pages, queries, cache[0], cache[1], out)
        sizes = (heads.scale * LOG2_E, heads.queries, heads.kv, heads.size, PAGE, self._width)
        if len(pieces):
            shape, group = self._decode, triton.next_power_of_2(heads.queries // heads.kv)
            attention_decode[(len(pieces) * heads.kv,)](
                *(pieces, *tensors, self._partial, self._partial_mass, self._arrivals, *sizes),
                ROWS=max(group, 16),
                KEYS=shape.columns,
                MERGED_ROWS=group,
                MERGED_PIECES=max(8192 // (group * self._width), 1),
                **shape.options,
                **self._card.chaining,
            )
        if len(tiles):
            shape = self._extend
            attention_extend[(len(tiles) * heads.queries,)](
                tiles, *tensors, *sizes, ROWS=shape.rows, KEYS=shape.columns, **shape.options
            )
        return out
