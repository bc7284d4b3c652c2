"""MoE routing: top-k softmax, and sorting the (row, expert) pairs by expert, with no host synchronization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Partials, Routing
from lorakeet.kernels.triton.elementwise import locate_block
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.partials import load_partials
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait

MAX_COMPARED = tl.constexpr(128)
"""Up to this many experts are ranked by comparing each with every other. Beyond, that is too much work."""
_GATE_BLOCK = 1024


@triton.jit
def rank_by_selection(keys: tl.tensor, expert: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """The ranks of the TOP_K largest keys, and TOP_K for the others. Of equal keys, the first ranks first."""
    # As integers of the same order, the keys are reduced across a warp by one instruction.
    bits = keys.to(tl.int32, bitcast=True)
    left, rank = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), tl.full(keys.shape, TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        is_next = expert == tl.min(tl.where(left == tl.max(left), expert, keys.shape[0]))
        left, rank = tl.where(is_next, -0x7FFFFFFF, left), tl.where(is_next, place, rank)
    return rank


@triton.jit(do_not_specialize=["num_rows"])
def routing_top_k(
    logits_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    expert_ids_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    expert_scales_ptr: tl.tensor,
    num_rows: tl.tensor,
    scale: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program routes one row. A graph's padding rows get the id NUM_EXPERTS, so they read no expert."""
    pdl_launch_dependents(PDL)
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    is_padding = tl.load(slot_mapping_ptr + row) < 0
    if expert_scales_ptr is not None:
        scale *= tl.load(expert_scales_ptr + expert, expert < NUM_EXPERTS)
    pdl_wait(PDL)
    mask = expert < NUM_EXPERTS
    logits = load_partials(logits_ptr, row * ROW_SIZE + expert, mask, num_rows * ROW_SIZE, NUM_PARTIALS)
    logits = tl.where(mask, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits))
    # An expert's rank is the number of experts that beat it. NaN becomes -inf, so that the ranks are
    # distinct.
    keys = tl.where(logits == logits, logits, -float("inf"))
    if BLOCK > MAX_COMPARED:
        rank = rank_by_selection(keys, expert, TOP_K)
    else:
        ties = (keys[None, :] == keys[:, None]) & (expert[None, :] < expert[:, None])
        rank = tl.sum(((keys[None, :] > keys[:, None]) | ties).to(tl.int32), 1)
    chosen = rank < TOP_K
    total = tl.sum(tl.where(chosen, weights, 0.0)) if RENORMALIZE else tl.sum(weights)
    tl.store(expert_ids_ptr + row * TOP_K + rank, tl.where(is_padding, NUM_EXPERTS, expert), chosen)
    tl.store(weights_ptr + row * TOP_K + rank, weights * scale / total, chosen)


@triton.jit(do_not_specialize=["num_pairs"])
def routing_sort_pairs(
    group_ids_ptr: tl.tensor,
    sorted_pairs_ptr: tl.tensor,
    group_starts_ptr: tl.tensor,
    num_pairs: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A counting sort. One program counts the pairs of all groups before its own, and then lists its own."""
    pdl_launch_dependents(PDL)
    group, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        earlier += (
            tl.load(group_ids_ptr + start + lanes, start + lanes < num_pairs, other=group) < group
        ).to(tl.int32)
    position = tl.sum(earlier)
    if group == 0:
        tl.store(group_starts_ptr, 0)
    for start in range(0, num_pairs, BLOCK):
        in_group = (tl.load(group_ids_ptr + start + lanes, start + lanes < num_pairs, other=-1) == group).to(
            tl.int32
        )
        tl.store(sorted_pairs_ptr + position + tl.cumsum(in_group, 0) - 1, start + lanes, in_group > 0)
        position += tl.sum(in_group)
    tl.store(group_starts_ptr + group + 1, position)


def make_groups(gpu: Gpu, group_ids: Tensor, num_groups: int) -> Groups:
    """`group_ids` is [rows, pairs of a row]. Where pairs seldom share a group, sorting them gains nothing."""
    (num_rows, per_row), flat_ids = group_ids.shape, group_ids.flatten()
    if num_rows == 1 or 8 * len(flat_ids) <= num_groups:
        return Groups(per_row, flat_ids)
    sorted_pairs, group_starts = torch.empty_like(flat_ids), flat_ids.new_empty(num_groups + 1)
    gpu.launch(
        routing_sort_pairs,
        num_groups,
        group_ids_ptr=flat_ids,
        sorted_pairs_ptr=sorted_pairs,
        group_starts_ptr=group_starts,
        num_pairs=len(flat_ids),
        BLOCK=2048,
        num_warps=8,
    )
    return Groups(per_row, flat_ids, sorted_pairs, group_starts)


def route(
    gpu: Gpu, logits: Partials, slot_mapping: Tensor, routing: Routing, expert_scales: Tensor | None
) -> tuple[Groups, Tensor]:
    num_partials, num_rows, row_size = logits.shape
    num_experts = row_size - routing.shared_gate
    expert_ids = logits.new_empty(num_rows, routing.top_k, dtype=torch.int32)
    weights = logits.new_empty(expert_ids.numel(), dtype=torch.float32)
    block = triton.next_power_of_2(num_experts)
    gpu.launch(
        routing_top_k,
        num_rows,
        logits_ptr=logits,
        slot_mapping_ptr=slot_mapping,
        expert_ids_ptr=expert_ids,
        weights_ptr=weights,
        expert_scales_ptr=expert_scales,
        num_rows=num_rows,
        scale=routing.scale,
        NUM_EXPERTS=num_experts,
        ROW_SIZE=row_size,
        TOP_K=routing.top_k,
        RENORMALIZE=routing.renormalize,
        NUM_PARTIALS=num_partials,
        BLOCK=block,
        num_warps=1 if block > MAX_COMPARED.value else max(block // 8, 1),
    )
    return make_groups(gpu, expert_ids, num_experts), weights


@triton.jit(do_not_specialize=["num_rows"])
def routing_sigmoid_gate(
    partials_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    NUM_LOGITS: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    LOGIT_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program multiplies BLOCK outputs of one row by the sigmoid of the row's last logit."""
    pdl_launch_dependents(PDL)
    row, columns = locate_block(size, BLOCK)
    pdl_wait(PDL)
    logit = load_partials(logits_ptr, (row + 1) * NUM_LOGITS - 1, True, num_rows * NUM_LOGITS, LOGIT_PARTIALS)
    x = load_partials(partials_ptr, row * size + columns, columns < size, num_rows * size, NUM_PARTIALS)
    tl.store(out_ptr + row * size + columns, x * tl.sigmoid(logit), columns < size)


def sigmoid_gate(gpu: Gpu, partials: Partials, logits: Partials) -> Partials:
    num_partials, num_rows, size = partials.shape
    out = partials.new_empty(1, num_rows, size)
    gpu.launch(
        routing_sigmoid_gate,
        num_rows * triton.cdiv(size, _GATE_BLOCK),
        partials_ptr=partials,
        logits_ptr=logits,
        out_ptr=out,
        num_rows=num_rows,
        size=size,
        NUM_LOGITS=logits.shape[2],
        NUM_PARTIALS=num_partials,
        LOGIT_PARTIALS=len(logits),
        BLOCK=_GATE_BLOCK,
    )
    return out
