"""A base weight's own copy of its input: rounded to FP8, or in GPTQ's activation order."""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.quantized import FP8, Fp8Weight, Int4Weight, QuantizedWeight, Weight
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.fp8 import FP8_MAX

FP8_GROUP = 128
"""Where a weight has scales for blocks, this many inputs share a scale."""
_BLOCK = 2048


def takes_fp8_input(gpu: Gpu, weight: Weight, dtype: torch.dtype) -> bool:
    """Whether W8A8 is possible."""
    if not (isinstance(weight, Fp8Weight) and weight.quantize_activations):
        return False
    num_inputs = weight.shape[-1]
    has_whole_groups = weight.group_size >= num_inputs or weight.group_size == FP8_GROUP
    return gpu.architecture >= 89 and dtype.itemsize == 2 and num_inputs % 16 == 0 and has_whole_groups


class Fp8Input(NamedTuple):
    """x[row, k] = values[row, k] * scales[k // GROUP_SIZE, row]. Kernels take this as one argument.

    Rows are padded to a multiple of 16, as cuBLAS needs. What the padding holds is undefined.
    """

    values_ptr: Tensor
    scales_ptr: Tensor
    padded_rows: int
    GROUP_SIZE: tl.constexpr
    """0 for a scale for each row."""

    @classmethod
    def empty(cls, num_rows: int, weight: Fp8Weight) -> Self:
        rows, num_groups = triton.cdiv(num_rows, 16) * 16, weight.scales.shape[-2]
        values = weight.values.new_empty(rows, weight.shape[-1], dtype=FP8)
        group_size = tl.constexpr(FP8_GROUP if num_groups > 1 else 0)
        return cls(values, weight.scales.new_empty(num_groups, rows), rows, group_size)

    def tiling(self) -> dict[str, Any]:
        """For a kernel that fills this. A program must hold all the columns that share a scale."""
        block = _BLOCK if self.GROUP_SIZE.value else triton.next_power_of_2(self.values_ptr.shape[1])
        return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def store_fp8_input(
    target: tl.tuple, x: tl.tensor, row: tl.tensor, first: tl.tensor, size: tl.tensor
) -> None:
    """x is float32: a row's columns from `first` on. Each group's largest element becomes FP8's largest."""
    BLOCK: tl.constexpr = x.shape[0]
    GROUP: tl.constexpr = target.GROUP_SIZE if target.GROUP_SIZE > 0 else BLOCK
    columns, starts = first + tl.arange(0, BLOCK), first + tl.arange(0, BLOCK // GROUP) * GROUP
    groups = tl.reshape(tl.where(columns < size, x, 0.0), (BLOCK // GROUP, GROUP))
    scales = tl.maximum(tl.max(tl.abs(groups), 1), 1e-30) / FP8_MAX
    values = tl.reshape(groups * (1 / scales)[:, None], (BLOCK,)).to(tl.float8e4nv)
    tl.store(target.values_ptr + row * size + columns, values, columns < size)
    tl.store(target.scales_ptr + starts // GROUP * target.padded_rows + row, scales, starts < size)


@triton.jit
def input_to_fp8(
    x_ptr: tl.tensor, target: tl.tuple, size: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program takes BLOCK columns of one row."""
    pdl_launch_dependents(PDL)
    blocks = tl.cdiv(size, BLOCK)
    row, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK
    columns = first + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    x = tl.load(x_ptr + row * size + columns, columns < size).to(tl.float32)
    store_fp8_input(target, x, row, first, size)


def to_fp8_input(gpu: Gpu, x: Tensor, weight: Fp8Weight) -> Fp8Input:
    """As a kernel of its own. The norm and the activation can also write one beside their result."""
    (num_rows, size), target = x.shape, Fp8Input.empty(len(x), weight)
    tiling = target.tiling()
    gpu.launch(
        input_to_fp8,
        num_rows * triton.cdiv(size, tiling["BLOCK"]),
        x_ptr=x,
        target=target,
        size=size,
        **tiling,
    )
    return target


@triton.jit
def input_reorder(
    x_ptr: tl.tensor,
    order_ptr: tl.tensor,
    group_ids_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_groups: tl.tensor,
    in_features: tl.tensor,
    size: tl.tensor,
    pairs_per_input: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program gathers BLOCK of the `size` columns of one row; or of one pair, in its expert's order."""
    pdl_launch_dependents(PDL)
    blocks = tl.cdiv(size, BLOCK)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if group_ids_ptr is not None:
        pdl_wait(PDL)
        order_ptr += tl.minimum(tl.load(group_ids_ptr + pair), num_groups - 1) * size
    sources = tl.load(order_ptr + columns, columns < size, other=-1)
    pdl_wait(PDL)
    x = tl.load(x_ptr + pair // pairs_per_input * in_features + sources, sources >= 0, other=0.0)
    tl.store(out_ptr + pair * size + columns, x, columns < size)


def in_stored_order(gpu: Gpu, x: Tensor, weight: QuantizedWeight, group_ids: Tensor | None = None) -> Tensor:
    """x itself, unless the weight has an `input_order`. For experts, that gives a row for each pair."""
    if not isinstance(weight, Int4Weight) or weight.input_order is None:
        return x
    out = x.new_empty(len(x if group_ids is None else group_ids), size := weight.input_order.shape[-1])
    gpu.launch(
        input_reorder,
        len(out) * triton.cdiv(size, 512),
        x_ptr=x,
        order_ptr=weight.input_order,
        group_ids_ptr=group_ids,
        out_ptr=out,
        num_groups=0 if group_ids is None else len(weight),
        in_features=x.shape[1],
        size=size,
        pairs_per_input=len(out) // len(x),
        BLOCK=512,
    )
    return out


def input_for(
    gpu: Gpu, x: Tensor, weight: QuantizedWeight, is_w8a8: bool, fp8_x: Fp8Input | None
) -> Tensor | Fp8Input:
    """What a dense weight multiplies. `fp8_x` is x in FP8, if an earlier kernel has made that."""
    if is_w8a8 and isinstance(weight, Fp8Weight):
        return fp8_x or to_fp8_input(gpu, x, weight)
    return in_stored_order(gpu, x, weight)
