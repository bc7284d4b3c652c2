"""Sends rows to experts, and sorts the pairs by group, with no word to the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Partials, Routing
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.pdl import load_partials, pdl_launch_dependents, pdl_wait


@triton.jit(do_not_specialize=["rows"])
def choose_experts(
    logits: tl.tensor,
    slots: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one row. A graph's padding goes to no expert, so it makes none be read."""
    pdl_launch_dependents(PDL)
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    padding = tl.load(slots + row) < 0
    pdl_wait(PDL)
    scores = load_partials(logits, row * EXPERTS + expert, expert < EXPERTS, rows * EXPERTS, TERMS)
    scores = tl.where(expert < EXPERTS, scores, -float("inf"))
    shares = tl.exp(scores - tl.max(scores))
    # An expert's standing is the number that beat it. NaN is made a number, so that each has its own.
    known = tl.where(scores == scores, scores, -float("inf"))
    beaten = (known[None, :] > known[:, None]) | (
        (known[None, :] == known[:, None]) & (expert[None, :] < expert[:, None])
    )
    standing = tl.sum(beaten.to(tl.int32), 1)
    chosen = standing < CHOSEN
    whole = tl.sum(tl.where(chosen, shares, 0.0)) if NORMALISED else tl.sum(shares)
    tl.store(choices + row * CHOSEN + standing, tl.where(padding, EXPERTS, expert), chosen)
    tl.store(weights + row * CHOSEN + standing, shares * scale / whole, chosen)


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    of_pair: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program counts the pairs of the groups before its own, and then lists its own."""
    pdl_launch_dependents(PDL)
    group, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (tl.load(of_pair + start + lanes, start + lanes < pairs, other=group) < group).to(tl.int32)
    place = tl.sum(earlier)
    if group == 0:
        tl.store(bounds, 0)
    for start in range(0, pairs, BLOCK):
        own = (tl.load(of_pair + start + lanes, start + lanes < pairs, other=-1) == group).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, start + lanes, own > 0)
        place += tl.sum(own)
    tl.store(bounds + group + 1, place)


def sort_into_groups(gpu: Gpu, choices: Tensor, groups: int) -> Groups:
    """`choices` is [rows, pairs of a row]."""
    of_pair = choices.flatten()
    order, bounds = torch.empty_like(of_pair), of_pair.new_empty(groups + 1)
    gpu.launch(sort_pairs, groups, of_pair, order, bounds, len(of_pair), 2048, num_warps=8)
    return Groups(choices.shape[1], of_pair, order, bounds)


def route(gpu: Gpu, logits: Partials, slots: Tensor, routing: Routing) -> tuple[Groups, Tensor]:
    terms, rows, experts = logits.shape
    choices = slots.new_empty(rows, routing.top_k)
    weights = slots.new_empty(choices.numel(), dtype=torch.float32)
    gpu.launch(
        *(choose_experts, rows, logits, slots, choices, weights, rows, routing.scale),
        *(experts, routing.top_k, routing.renormalize, terms, triton.next_power_of_2(experts)),
    )
    return sort_into_groups(gpu, choices, experts), weights
