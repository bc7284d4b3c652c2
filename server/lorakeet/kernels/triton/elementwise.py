"""The steps between the products. Each adds up the terms of the product before it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Activation, Norm, Partials
from lorakeet.kernels.triton.adapter_table import GAIN, SHIFT, RowAdapterTable, own_or
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.pdl import load_partials, pdl_launch_dependents, pdl_wait


@triton.jit
def locate_block(width: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """For a program that takes a block of one row: the row, and the columns."""
    blocks = tl.cdiv(width, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def embed_tokens(
    tokens: tl.tensor,
    sampled_tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = locate_block(width, BLOCK)
    token = tl.load(tokens + row).to(tl.int64)
    token = tl.load(sampled_tokens - 1 - token, token < 0, other=token) - first
    values = tl.load(table + token * width + columns, (columns < width) & (token >= 0) & (token < count), 0.0)
    tl.store(out + row * width + columns, values, columns < width)


def embed(
    gpu: Gpu, tokens: Tensor, sampled_tokens: Tensor, table: Tensor, first_token: int, out: Tensor
) -> None:
    programs = len(tokens) * triton.cdiv(table.shape[1], 1024)
    gpu.launch(embed_tokens, programs, tokens, sampled_tokens, table, out, first_token, *table.shape, 1024)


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
    PDL: tl.constexpr,
) -> None:
    """One program takes one whole row. Steps count in rows."""
    pdl_launch_dependents(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    gain = own_or(tl.load(gains + columns, inside), adapters, pool, row, module, columns, inside, GAIN)
    pdl_wait(PDL)
    x = tl.load(residual + row * width + columns, inside, other=0.0).to(tl.float32)
    if TERMS > 0:
        change = load_partials(update, row * row_step * width + columns, inside, term_step * width, TERMS)
        if MORE_TERMS > 0:
            change += load_partials(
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
    gpu: Gpu,
    owners: RowAdapterTable,
    updates: Sequence[Partials],
    residual: Tensor,
    norm: Norm,
    update_norm: Norm | None,
) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual)
    both = [(terms, terms.stride(0) // width, terms.stride(1) // width, len(terms)) for terms in updates]
    first, second = [*both, (None, 0, 0, 0), (None, 0, 0, 0)][:2]
    block = triton.next_power_of_2(width)
    gpu.launch(
        *(add_and_norm, rows, *first, *second, residual, out, norm.weight, norm.bias, norm.module),
        *((update_norm.weight, update_norm.module) if update_norm else (None, 0)),
        *(*owners, width, norm.eps, block),
        num_warps=min(max(block // 256, 1), 16),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def activation(
    partials: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    FUNCTION: tl.constexpr,
    HALVES: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The product is [terms, rows, HALVES * width]."""
    pdl_launch_dependents(PDL)
    row, columns = locate_block(width, BLOCK)
    inside = columns < width
    pdl_wait(PDL)
    x = load_partials(partials, HALVES * row * width + columns, inside, HALVES * rows * width, TERMS)
    if FUNCTION == "silu":
        x *= tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    if HALVES == 2:
        x *= load_partials(partials, (2 * row + 1) * width + columns, inside, 2 * rows * width, TERMS)
    if weights is not None:
        x *= tl.load(weights + row)
    tl.store(out + row * width + columns, x, inside)


def activate(gpu: Gpu, partials: Partials, kind: Activation, weights: Tensor | None) -> Tensor:
    terms, rows, both = partials.shape
    halves = 1 + kind.gated
    out = partials.new_empty(rows, width := both // halves)
    programs = rows * triton.cdiv(width, 2048)
    gpu.launch(activation, programs, partials, weights, out, rows, width, kind.function, halves, terms, 2048)
    return out


@triton.jit(do_not_specialize=["rows", "module"])
def lora_rescale(
    partials: tl.tensor,
    out: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    module: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    row, columns = locate_block(width, BLOCK)
    inside = columns < width
    gain = own_or(1.0, adapters, pool, row, module, columns, inside, GAIN)
    shift = own_or(0.0, adapters, pool, row, module, columns, inside, SHIFT)
    pdl_wait(PDL)
    total = load_partials(partials, row * width + columns, inside, rows * width, TERMS)
    tl.store(out + row * width + columns, total * gain + shift, inside)


def rescale(gpu: Gpu, owners: RowAdapterTable, partials: Partials, module: int) -> Partials:
    terms, rows, width = partials.shape
    out = partials.new_empty(1, rows, width)
    programs = rows * triton.cdiv(width, 1024)
    gpu.launch(lora_rescale, programs, partials, out, *owners, module, rows, width, terms, 1024)
    return out
