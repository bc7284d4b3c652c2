"""The items that a program takes, and their rows and keys. Producers and consumers must agree on these."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from lorakeet.kernels.triton.attention_prefill import (
    CONTEXT_LEN,
    FIRST_PACKED_ROW,
    NUM_PACKED_ROWS,
    QUERY_START,
    TABLE_OFFSET,
    TILE_COLUMNS,
)
from lorakeet.kernels.triton.attention_tiles import BLOCK_SIZE

CONSUMER_ROWS, NUM_CONSUMERS = map(gl.constexpr, (64, 2))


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
