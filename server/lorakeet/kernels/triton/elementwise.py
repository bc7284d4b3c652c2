"""The steps between the products. Each adds up the terms of the product before it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Activation, Addends, Norm
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.chain import add_up, admit_next, await_inputs
from lorakeet.kernels.triton.entries import GAIN, SHIFT, Owners, own_or


@triton.jit
def locate_block(width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """For a program that takes a block of one row: the row, and the columns."""
    blocks = tl.cdiv(width, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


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
    row, columns = locate_block(width, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    token = tl.load(drawn - 1 - token, token < 0, other=token) - first
    values = tl.load(table + token * width + columns, (columns < width) & (token >= 0) & (token < count), 0.0)
    tl.store(out + row * width + columns, values, columns < width)


def embed(card: Card, tokens: Tensor, drawn: Tensor, table: Tensor, first_token: int, out: Tensor) -> None:
    programs = len(tokens) * triton.cdiv(table.shape[1], 1024)
    card.launch(embed_tokens, programs, tokens, drawn, table, out, first_token, *table.shape, 1024)


@triton.jit(
    do_not_specialize=["term_step", "row_step", "more_term_step", "more_row_step", "module", "update_module"]
)
def add_and_norm(
    update: tl.tensor,
    term_step: tl.tensor,
    row_step: tl.tensor,
    TERMS: tl.constexpr,
    more: tl.tensor,
    more_term_step: tl.tensor,
    more_row_step: tl.tensor,
    MORE_TERMS: tl.constexpr,
    residual: tl.tensor,
    out: tl.tensor,
    gains: tl.tensor,
    biases: tl.tensor,
    module: tl.tensor,
    update_gains: tl.tensor,
    update_module: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One program takes one whole row. Steps count in rows."""
    admit_next(CHAINED)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    gain = own_or(tl.load(gains + columns, inside), adapters, pool, row, module, columns, inside, GAIN)
    await_inputs(CHAINED)
    x = tl.load(residual + row * width + columns, inside, other=0.0).to(tl.float32)
    if TERMS > 0:
        change = add_up(update, row * row_step * width + columns, inside, term_step * width, TERMS)
        if MORE_TERMS > 0:
            change += add_up(
                more, row * more_row_step * width + columns, inside, more_term_step * width, MORE_TERMS
            )
        if update_gains is not None:
            first_gain = tl.load(update_gains + columns, inside, other=0.0)
            first_gain = own_or(first_gain, adapters, pool, row, update_module, columns, inside, GAIN)
            change *= tl.rsqrt(tl.sum(change * change) / width + eps) * first_gain
        x += change
        tl.store(residual + row * width + columns, x, inside)
    if biases is not None:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / width + eps) * gain
    if biases is not None:
        x += own_or(tl.load(biases + columns, inside), adapters, pool, row, module, columns, inside, SHIFT)
    tl.store(out + row * width + columns, x, inside)


def add_norm(
    card: Card,
    owners: Owners,
    updates: Sequence[Addends],
    residual: Tensor,
    norm: Norm,
    update_norm: Norm | None,
) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    both = [(terms, terms.stride(0) // width, terms.stride(1) // width, len(terms)) for terms in updates]
    first, second = [*both, (None, 0, 0, 0), (None, 0, 0, 0)][:2]
    block = triton.next_power_of_2(width)
    card.launch(
        *(add_and_norm, rows, *first, *second, residual, out, norm.gain, norm.bias, norm.module),
        *((update_norm.gain, update_norm.module) if update_norm else (None, 0)),
        *(*owners, width, norm.eps, block),
        num_warps=min(max(block // 256, 1), 16),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def activation(
    product: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    FUNCTION: tl.constexpr,
    HALVES: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The product is [terms, rows, HALVES * width]."""
    admit_next(CHAINED)
    row, columns = locate_block(width, BLOCK)
    inside = columns < width
    await_inputs(CHAINED)
    x = add_up(product, HALVES * row * width + columns, inside, HALVES * rows * width, TERMS)
    if FUNCTION == "silu":
        x *= tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if HALVES == 2:
        x *= add_up(product, (2 * row + 1) * width + columns, inside, 2 * rows * width, TERMS)
    if weights is not None:
        x *= tl.load(weights + row)
    tl.store(out + row * width + columns, x, inside)


def activate(card: Card, product: Addends, kind: Activation, weights: Tensor | None) -> Tensor:
    terms, rows, both = product.shape
    halves = 1 + kind.gated
    out = product.new_empty(rows, width := both // halves)
    programs = rows * triton.cdiv(width, 2048)
    card.launch(activation, programs, product, weights, out, rows, width, kind.function, halves, terms, 2048)
    return out


@triton.jit(do_not_specialize=["rows", "module"])
def lora_rescale(
    product: tl.tensor,
    out: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    admit_next(CHAINED)
    row, columns = locate_block(width, BLOCK)
    inside = columns < width
    gain = own_or(1.0, adapters, pool, row, module, columns, inside, GAIN)
    shift = own_or(0.0, adapters, pool, row, module, columns, inside, SHIFT)
    await_inputs(CHAINED)
    total = add_up(product, row * width + columns, inside, rows * width, TERMS)
    tl.store(out + row * width + columns, total * gain + shift, inside)


def rescale(card: Card, owners: Owners, product: Addends, module: int) -> Addends:
    terms, rows, width = product.shape
    out = product.new_empty(1, rows, width)
    programs = rows * triton.cdiv(width, 1024)
    card.launch(lora_rescale, programs, product, out, *owners, module, rows, width, terms, 1024)
    return out
