"""Products in which each pair of `Groups` has its group's own matrix, and its row's own adapter of that."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Groups, Linear
from lorakeet.kernels.triton.adapter_table import RANK_ALIGN, A, B, read_module, unit
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.lora import RANKS, LoraWork, expand_span, shrink_span
from lorakeet.kernels.triton.matmul import multiply_span, row_class
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait

NOBODY = tl.constexpr(1 << 62)


@triton.jit
def grouped_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    groups: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    sharing: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes COLUMNS outputs of up to ROWS pairs of one group. `sharing` pairs read a row of x."""
    blocks = tl.cdiv(outputs, COLUMNS)
    tile, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    each = tl.arange(0, GROUPS)
    starts, ends = tl.load(bounds + each, each < groups, 0), tl.load(bounds + each + 1, each < groups, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    passed = tl.cumsum(tiles, 0)
    group = tl.sum((passed <= tile).to(tl.int32))
    if group >= groups:
        return
    place = tl.sum(tl.where(each == group, starts + (tile - passed + tiles) * ROWS, 0)) + tl.arange(0, ROWS)
    present = place < tl.load(bounds + group + 1)
    pair = tl.load(order + place, present, other=0)
    lines = weight + (group.to(tl.int64) * outputs + tl.minimum(column, outputs - 1)) * inputs
    total = multiply_span(
        lines, x + (pair // sharing).to(tl.int64) * inputs, present, inputs, DEPTH, EVEN, ""
    )
    targets = out + pair.to(tl.int64)[None, :] * outputs + column[:, None]
    tl.store(targets, total, present[None, :] & (column[:, None] < outputs))


@triton.jit(do_not_specialize=["module", "modules", "lanes"])
def lora_grouped(
    x: tl.tensor,
    out: tl.tensor,
    of_pair: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    groups: tl.tensor,
    module: tl.tensor,
    modules: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    sharing: tl.tensor,
    per_row: tl.tensor,
    lanes: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds LoRA to a grouped product whose modules all have one width.

    Sorting keeps rows in order, so pairs with one group and one adapter stand together. A program takes one
    module of ROWS sorted pairs, and of the kinds of pair that it finds there, one in `lanes`.
    """
    lane, which = tl.program_id(0) % lanes, tl.program_id(0) // lanes % modules
    place = tl.program_id(0) // (lanes * modules) * ROWS + tl.arange(0, ROWS)
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    present = place < tl.load(bounds + groups)
    pair = tl.load(order + place, present, other=0)
    owner = tl.load(adapters + pair // per_row, present, other=-1)
    kinds = tl.where(owner >= 0, tl.load(of_pair + pair).to(tl.int64) << 32 | owner, NOBODY)
    xs = x + (pair // sharing).to(tl.int64)[:, None] * inputs
    outs = out + (pair.to(tl.int64)[:, None] * modules + which) * width
    kind, turn = tl.min(kinds), 0
    while kind < NOBODY:
        if turn % lanes == lane:
            adapter, entry = kind.to(tl.int32), module + (kind >> 32).to(tl.int32) * modules + which
            a, rank, scale = read_module(pool, adapter, entry, A)
            b = read_module(pool, adapter, entry, B)[0]
            own, bulk = (kinds == kind)[:, None], rank // RANK_ALIGN * RANK_ALIGN
            for first in range(0, bulk, RANKS):
                low = shrink_span(xs, own, a + first * inputs, bulk - first, inputs, inputs, DEPTH, STAGES)
                expand_span(
                    low,
                    outs,
                    own,
                    b + first,
                    (bulk, 1),
                    bulk - first,
                    (0, width),
                    scale,
                    True,
                    COLUMNS,
                    STAGES,
                    True,
                )
                tl.debug_barrier()
            if bulk < rank:
                rest = b + tl.cdiv(width * bulk, unit(pool)) * unit(pool)
                last = shrink_span(xs, own, a + bulk * inputs, rank - bulk, inputs, inputs, DEPTH, STAGES)
                expand_span(
                    last,
                    outs,
                    own,
                    rest,
                    (1, width),
                    rank - bulk,
                    (0, width),
                    scale,
                    True,
                    COLUMNS,
                    STAGES,
                    True,
                )
        kinds = tl.where(kinds == kind, NOBODY, kinds)
        kind, turn = tl.min(kinds), turn + 1


def shape_name(pairs: int, groups: int) -> str:
    """A tile should hold a group that gets somewhat more than its share."""
    return f"grouped/{min(row_class(pairs * 5 // (4 * groups)), 128)}"


def multiply(gpu: Gpu, x: Tensor, linear: Linear, groups: Groups) -> Tensor:
    (count, outputs, inputs), pairs = linear.weight.shape, len(groups.order)
    shape = gpu.shape(shape_name(pairs, count)).shrunk(x.element_size() // 2, "depth")
    out = x.new_empty(pairs, outputs)
    gpu.launch(
        grouped_matmul_kernel,
        (pairs // shape.rows + min(count, pairs)) * triton.cdiv(outputs, shape.columns),
        *(x, linear.weight, out, groups.order, groups.bounds, count, outputs, inputs, pairs // len(x)),
        *(triton.next_power_of_2(count), shape.rows, shape.columns, shape.depth, inputs % shape.depth == 0),
        shape=shape,
    )
    return out


def add_lora(
    gpu: Gpu, lora: LoraWork, adapters: Tensor, x: Tensor, linear: Linear, groups: Groups, out: Tensor
) -> None:
    shape = gpu.shape(f"grouped_lora/{lora.rows}").shrunk(x.element_size() // 2, "depth")
    tiles = triton.cdiv(len(out), shape.rows) * len(linear.output_sizes)
    lanes = min(triton.cdiv(16 * gpu.programs(shape), tiles), shape.rows)
    gpu.launch(
        *(
            lora_grouped,
            tiles * lanes,
            x,
            out,
            groups.of_pair,
            groups.order,
            groups.bounds,
            adapters,
            lora.pool,
        ),
        *(len(linear.weight), linear.module, len(linear.output_sizes), linear.output_sizes[0], x.shape[1]),
        *(len(out) // len(x), groups.per_row, lanes, shape.rows, shape.depth, shape.columns, shape.stages),
        shape=shape,
    )
