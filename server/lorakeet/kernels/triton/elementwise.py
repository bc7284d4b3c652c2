"""The kernels between the matmuls: embedding, residual add with norm, activation, and DoRA's rescaling."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Activation, Norm, Partials
from lorakeet.kernels.triton.adapter_table import ENTRY_GAIN, ENTRY_SHIFT, RowAdapters, load_adapter_vector
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.partials import load_partials
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.inputs import Fp8Input, store_fp8_input

_BLOCK, _ACTIVATION_BLOCK = 1024, 2048


def row_tiling(size: int) -> dict[str, Any]:
    """The arguments of a kernel whose programs each hold a whole row."""
    block = triton.next_power_of_2(size)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


@triton.jit
def locate_block(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """For a program that takes BLOCK columns of one row: the row, and the columns."""
    blocks = tl.cdiv(size, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def embed_tokens(
    token_ids_ptr: tl.tensor,
    sampled_tokens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    hidden_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program copies BLOCK columns of one token's row of the table, [num_tokens, hidden_size]."""
    row, columns = locate_block(hidden_size, BLOCK)
    token = tl.load(token_ids_ptr + row).to(tl.int64)
    token = tl.load(sampled_tokens_ptr - 1 - token, token < 0, other=token) - first_token
    mask = columns < hidden_size
    values = tl.load(
        table_ptr + token * hidden_size + columns, mask & (token >= 0) & (token < num_tokens), 0.0
    )
    tl.store(out_ptr + row * hidden_size + columns, values, mask)


def embed(
    gpu: Gpu, *, token_ids: Tensor, sampled_tokens: Tensor, table: Tensor, first_token: int, out: Tensor
) -> None:
    gpu.launch(
        embed_tokens,
        len(token_ids) * triton.cdiv(table.shape[1], _BLOCK),
        token_ids_ptr=token_ids,
        sampled_tokens_ptr=sampled_tokens,
        table_ptr=table,
        out_ptr=out,
        first_token=first_token,
        num_tokens=len(table),
        hidden_size=table.shape[1],
        BLOCK=_BLOCK,
    )


@triton.jit(
    do_not_specialize=[
        "a_partial_stride",
        "a_row_stride",
        "b_partial_stride",
        "b_row_stride",
        "module",
        "update_module",
    ]
)
def add_and_norm(
    a_ptr: tl.tensor,
    a_partial_stride: tl.tensor,
    a_row_stride: tl.tensor,
    b_ptr: tl.tensor,
    b_partial_stride: tl.tensor,
    b_row_stride: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    module: tl.tensor,
    update_weight_ptr: tl.tensor,
    update_module: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    fp8_out: tl.tuple,
    A_PARTIALS: tl.constexpr,
    B_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program adds the updates a and b to one row of the residual, scales it, and normalizes it.

    Strides count rows. With no weight, there is no norm and no output.
    """
    pdl_launch_dependents(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask = columns < size
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + columns, mask)
        weight = load_adapter_vector(weight, adapters_ptr, pool_ptr, row, module, columns, mask, ENTRY_GAIN)
    pdl_wait(PDL)
    x = tl.load(residual_ptr + row * size + columns, mask, other=0.0).to(tl.float32)
    if A_PARTIALS > 0:
        update = load_partials(
            a_ptr, row * a_row_stride * size + columns, mask, a_partial_stride * size, A_PARTIALS
        )
        if B_PARTIALS > 0:
            update += load_partials(
                b_ptr, row * b_row_stride * size + columns, mask, b_partial_stride * size, B_PARTIALS
            )
        if update_weight_ptr is not None:
            update_weight = tl.load(update_weight_ptr + columns, mask, other=0.0)
            update_weight = load_adapter_vector(
                update_weight, adapters_ptr, pool_ptr, row, update_module, columns, mask, ENTRY_GAIN
            )
            update *= tl.rsqrt(tl.sum(update * update) / size + eps) * update_weight
        x += update
    if scale is not None:
        x *= scale
    if A_PARTIALS > 0 or scale is not None:
        tl.store(residual_ptr + row * size + columns, x, mask)
    if weight_ptr is not None:
        if bias_ptr is not None:
            x = tl.where(mask, x - tl.sum(x) / size, 0.0)
        x *= tl.rsqrt(tl.sum(x * x) / size + eps) * weight
        if bias_ptr is not None:
            bias = tl.load(bias_ptr + columns, mask)
            x += load_adapter_vector(bias, adapters_ptr, pool_ptr, row, module, columns, mask, ENTRY_SHIFT)
        tl.store(out_ptr + row * size + columns, x, mask)
        if fp8_out is not None:
            store_fp8_input(fp8_out, x, row, 0, size)


def add_norm(
    gpu: Gpu,
    adapters: RowAdapters,
    updates: Sequence[Partials],
    residual: Tensor,
    norm: Norm | None,
    update_norm: Norm | None,
    scale: float | None,
    fp8_out: Fp8Input | None = None,
) -> Tensor:
    """`fp8_out` is filled with a copy of the norm's result."""
    if not (updates or norm or scale is not None):
        return residual
    num_rows, size = residual.shape
    out, either_norm = torch.empty_like(residual) if norm else residual, norm or update_norm
    a, b = [*updates, None, None][:2]
    gpu.launch(
        add_and_norm,
        num_rows,
        a_ptr=a,
        a_partial_stride=0 if a is None else a.stride(0) // size,
        a_row_stride=0 if a is None else a.stride(1) // size,
        b_ptr=b,
        b_partial_stride=0 if b is None else b.stride(0) // size,
        b_row_stride=0 if b is None else b.stride(1) // size,
        residual_ptr=residual,
        out_ptr=out,
        weight_ptr=norm.weight if norm else None,
        bias_ptr=norm.bias if norm else None,
        module=norm.module if norm else 0,
        update_weight_ptr=update_norm.weight if update_norm else None,
        update_module=update_norm.module if update_norm else 0,
        adapters_ptr=adapters.addresses,
        pool_ptr=adapters.pool,
        size=size,
        eps=either_norm.eps if either_norm else 0.0,
        scale=None if scale is None else float(scale),
        fp8_out=fp8_out,
        A_PARTIALS=0 if a is None else len(a),
        B_PARTIALS=0 if b is None else len(b),
        **row_tiling(size),
    )
    return out


@triton.jit
def apply_activation(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        x *= tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(FUNCTION == "gelu_tanh")
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit(do_not_specialize=["num_rows"])
def activation_kernel(
    partials_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    weights_stride: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    fp8_out: tl.tuple,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK outputs of one row. The input has 2 * size columns if GATED, and else size.

    There is a weight for each output if the weights have a stride, and else one for each row.
    """
    pdl_launch_dependents(PDL)
    row, columns = locate_block(size, BLOCK)
    mask, row_stride = columns < size, (2 if GATED else 1) * size
    pdl_wait(PDL)
    offsets, stride = row * row_stride + columns, num_rows * row_stride
    x = load_partials(partials_ptr, offsets, mask, stride, NUM_PARTIALS)
    if FUNCTION == "clamped_silu":
        up = load_partials(partials_ptr, offsets + size, mask, stride, NUM_PARTIALS)
        x = tl.minimum(x, LIMIT, tl.PropagateNan.ALL)
        x *= tl.sigmoid(ALPHA * x) * (tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1)
    else:
        x = apply_activation(x, FUNCTION)
        if GATED:
            x *= load_partials(partials_ptr, offsets + size, mask, stride, NUM_PARTIALS)
    if weights_stride is not None:
        x *= tl.load(weights_ptr + row * weights_stride + columns, mask)
    elif weights_ptr is not None:
        x *= tl.load(weights_ptr + row)
    tl.store(out_ptr + row * size + columns, x, mask)
    if fp8_out is not None:
        store_fp8_input(fp8_out, x, row, tl.program_id(0) % tl.cdiv(size, BLOCK) * BLOCK, size)


def activate(
    gpu: Gpu,
    partials: Partials,
    activation: Activation,
    weights: Tensor | None,
    fp8_out: Fp8Input | None = None,
) -> Tensor:
    """`fp8_out` is filled with a copy of the result."""
    num_partials, num_rows, in_size = partials.shape
    out = partials.new_empty(num_rows, size := in_size // (1 + activation.gated))
    tiling: dict[str, Any] = fp8_out.tiling() if fp8_out else {"BLOCK": _ACTIVATION_BLOCK}
    gpu.launch(
        activation_kernel,
        num_rows * triton.cdiv(size, tiling["BLOCK"]),
        partials_ptr=partials,
        weights_ptr=weights,
        weights_stride=weights.stride(0) if weights is not None and weights.ndim == 2 else None,
        out_ptr=out,
        num_rows=num_rows,
        size=size,
        FUNCTION=activation.function,
        GATED=activation.gated,
        LIMIT=float(activation.limit),
        ALPHA=float(activation.alpha),
        NUM_PARTIALS=num_partials,
        fp8_out=fp8_out,
        **tiling,
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "module"])
def lora_rescale(
    partials_ptr: tl.tensor,
    out_ptr: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    module: tl.tensor,
    num_rows: tl.tensor,
    size: tl.tensor,
    NUM_PARTIALS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program applies its row's adapter's gain and shift to BLOCK outputs."""
    pdl_launch_dependents(PDL)
    row, columns = locate_block(size, BLOCK)
    mask = columns < size
    gain = load_adapter_vector(1.0, adapters_ptr, pool_ptr, row, module, columns, mask, ENTRY_GAIN)
    shift = load_adapter_vector(0.0, adapters_ptr, pool_ptr, row, module, columns, mask, ENTRY_SHIFT)
    pdl_wait(PDL)
    total = load_partials(partials_ptr, row * size + columns, mask, num_rows * size, NUM_PARTIALS)
    tl.store(out_ptr + row * size + columns, total * gain + shift, mask)


def rescale(gpu: Gpu, adapters: RowAdapters, partials: Partials, module: int) -> Partials:
    num_partials, num_rows, size = partials.shape
    out = partials.new_empty(1, num_rows, size)
    gpu.launch(
        lora_rescale,
        num_rows * triton.cdiv(size, _BLOCK),
        partials_ptr=partials,
        out_ptr=out,
        adapters_ptr=adapters.addresses,
        pool_ptr=adapters.pool,
        module=module,
        num_rows=num_rows,
        size=size,
        NUM_PARTIALS=num_partials,
        BLOCK=_BLOCK,
    )
    return out
