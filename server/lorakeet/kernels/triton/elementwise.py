"""The steps between the products. Each adds up the terms of the product before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Addends, Heads
from lorakeet.kernels.batch import PAGE
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.chain import add_up, admit_next, await_inputs


@triton.jit
def embed_tokens(
    tokens: tl.tensor,
    drawn: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program copies a block of one token's row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    token = tl.load(drawn - 1 - token, token < 0, other=token) - first
    values = tl.load(table + token * width + columns, (columns < width) & (token >= 0) & (token < count), 0.0)
    tl.store(out + row * width + columns, values, columns < width)


def embed(tokens: Tensor, drawn: Tensor, table: Tensor, first_token: int) -> Tensor:
    count, width = table.shape
    out = table.new_empty(len(tokens), width)
    embed_tokens[len(tokens), triton.cdiv(width, 1024)](
        tokens, drawn, table, out, first_token, count, width, BLOCK=1024
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def add_and_norm(
    update: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes one whole row."""
    admit_next(CHAINED)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(CHAINED)
    x = add_up(update, offsets, inside, rows * width, TERMS) + tl.load(residual + offsets, inside, other=0.0)
    tl.store(residual + offsets, x, inside)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / width + eps) * gain, inside)


def add_norm(card: Card, update: Addends, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    terms, rows, width = update.shape
    out = torch.empty_like(residual)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    add_and_norm[(rows,)](
        update, residual, weight, out, rows, width, eps, terms, block, num_warps=warps, **card.chaining
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def gated_silu(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """gate_up is [terms, rows, 2 * width]. One program takes a block of one row."""
    admit_next(CHAINED)
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    await_inputs(CHAINED)
    gate = add_up(gate_up, 2 * row * width + columns, inside, 2 * rows * width, TERMS)
    up = add_up(gate_up, (2 * row + 1) * width + columns, inside, 2 * rows * width, TERMS)
    tl.store(out + row * width + columns, gate * tl.sigmoid(gate) * up, inside)


def activate(card: Card, gate_up: Addends, dtype: torch.dtype) -> Tensor:
    terms, rows, both = gate_up.shape
    width = both // 2
    out = gate_up.new_empty(rows, width, dtype=dtype)
    gated_silu[(rows * triton.cdiv(width, 2048),)](gate_up, out, rows, width, terms, 2048, **card.chaining)
    return out


@triton.jit(do_not_specialize=["rows"])
def attention_rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    TERMS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes HEADS of one row's query, key and value heads. A negative slot stores nothing."""
    admit_next(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, HALF)[None, :]
    inside = column < SIZE // 2
    slot = tl.load(slots + row).to(tl.int64)
    angles = rotary + tl.load(positions + row).to(tl.int64) * SIZE + column
    is_query, is_value = head < QUERIES, head >= QUERIES + KV
    cos = tl.where(is_value, 1.0, tl.load(angles, inside))
    sin = tl.where(is_value, 0.0, tl.load(angles + SIZE // 2, inside))
    width: tl.constexpr = (QUERIES + 2 * KV) * SIZE
    inside &= head < QUERIES + 2 * KV
    await_inputs(CHAINED)
    first = add_up(qkv, row * width + head * SIZE + column, inside, rows * width, TERMS)
    second = add_up(qkv, row * width + head * SIZE + SIZE // 2 + column, inside, rows * width, TERMS)
    cached = ((slot // PAGE * KV + (head - QUERIES) % KV) * PAGE + slot % PAGE) * SIZE + column
    for half in tl.static_range(2):
        turned = first * cos - second * sin if half == 0 else second * cos + first * sin
        shift = half * (SIZE // 2)
        tl.store(queries + (row * QUERIES + head) * SIZE + shift + column, turned, inside & is_query)
        tl.store(keys + cached + shift, turned, inside & ~is_query & ~is_value & (slot >= 0))
        tl.store(values + cached + shift, turned, inside & is_value & (slot >= 0))


def rotate_and_store(
    card: Card, qkv: Addends, rotary: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, heads: Heads
) -> Tensor:
    """Returns the queries, [rows, heads.queries, heads.size]."""
    terms, rows, _ = qkv.shape
    queries = cache.new_empty(rows, heads.queries, heads.size)
    attention_rotate_and_store[rows, triton.cdiv(heads.queries + 2 * heads.kv, 16)](
        *(qkv, rotary, positions, slots, queries, cache[0], cache[1], rows),
        *(heads.queries, heads.kv, heads.size, PAGE, terms),
        HEADS=16,
        HALF=triton.next_power_of_2(heads.size // 2),
        **card.chaining,
    )
    return queries
