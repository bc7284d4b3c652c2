"""Loads tiles of a quantized weight, unpacks them in registers, and multiplies by them.

The weight is the left operand of the dot, which tensor cores take from registers. Triton moves its layout
conversion above the unpacking, so only packed bytes pass through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import quantized
from lorakeet.kernels.triton.quantized.fp8 import from_fp8
from lorakeet.kernels.triton.quantized.ptx import ADD, CENTER, INT4, INT4_BASE, MULTIPLY, MXFP4, NF4

RUN = tl.constexpr(quantized.RUN)
E2M1_VALUES, NF4_VALUES = tl.constexpr(quantized.E2M1_VALUES), tl.constexpr(quantized.NF4_VALUES)
MXFP4_SHIFT = tl.constexpr(quantized.MXFP4_MAX_EXPONENT)


class Operands(NamedTuple):
    """What a kernel needs for a quantized weight, as one argument. With an unquantized one, that is None.

    Kernels test the plain weight instead: Triton 3.6 fails on `is None` for a tuple that holds a None.
    """

    x_ptr: Tensor
    """[rows, K]: the base weight's input, which may be reordered or FP8. LoRA never reads it."""
    x_scales_ptr: Tensor | None
    """[groups, x_rows], if x is FP8."""
    x_rows: int | None
    values_ptr: Tensor
    scales_ptr: Tensor
    zeros_ptr: Tensor | None
    num_inputs: int
    """K, as stored."""
    FORMAT: tl.constexpr
    """fp8, int4, mxfp4 or nf4."""
    GROUP_SIZE: tl.constexpr
    """0 if there is one group."""
    SPAN: tl.constexpr
    """A tile has a scale for every SPAN columns: the greatest divisor of its width and of a group."""
    ROWS_PER_SCALE: tl.constexpr
    WHOLE_WORDS: tl.constexpr
    """Each group's scales and zeros start at a multiple of 4 elements, also for an expert's second module."""
    NUM_STAGES: tl.constexpr


@triton.jit
def places_in_words(w: tl.tuple, row: tl.tensor) -> tl.tensor:
    """[rows, 1], for `load_by_word`: each row's number, as the result of a load that reads nothing.

    Triton unpacks in the dot operand's layout only if all that goes into it is loads and constants.
    """
    return tl.load(w.scales_ptr.to(tl.pointer_type(tl.int32)) + row, row < 0, other=row)[:, None]


@triton.jit
def load_by_word(ptr: tl.tensor, index: tl.tensor, places: tl.tensor) -> tl.tensor:
    """ptr[index]. Triton pipelines a load only if each thread takes 4 bytes, so this reads whole words.

    `places` equals `index` modulo 4. Without it, this is a plain load. With it, `index` may hold only one of
    the rows that share a word.
    """
    dtype: tl.constexpr = ptr.dtype.element_ty
    BITS: tl.constexpr = dtype.primitive_bitwidth
    if BITS == 32 or places is None:
        return tl.load(ptr + index)
    else:  # noqa: RET505
        word = tl.load(ptr.to(tl.pointer_type(tl.int32)) + (index >> (2 if BITS == 8 else 1)))
        if index.shape[0] < places.shape[0]:
            shape: tl.constexpr = (index.shape[0], 32 // BITS, index.shape[1])
            word = tl.reshape(tl.broadcast_to(word[:, None, :], shape), (places.shape[0], index.shape[1]))
        element = word >> (places * BITS & 31)
        return element.to(tl.int8 if BITS == 8 else tl.int16).to(dtype, bitcast=True)


@triton.jit
def scale_index(
    w: tl.tuple, expert: tl.tensor, row: tl.tensor, num_outputs: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Of the scale for w[expert, row, k]. Past the last column, it is the last group's."""
    width = tl.cdiv(num_outputs, w.ROWS_PER_SCALE)
    if w.GROUP_SIZE == 0:
        group = expert + 0 * k
    else:
        num_groups = tl.cdiv(w.num_inputs, w.GROUP_SIZE)
        group = expert * num_groups + tl.minimum(k // w.GROUP_SIZE, num_groups - 1)
    return group * width + row // w.ROWS_PER_SCALE


@triton.jit
def spread(x: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Repeats each column SPAN times."""
    repeated = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], SPAN))
    return tl.reshape(repeated, (x.shape[0], x.shape[1] * SPAN))


@triton.jit
def value_pointers(
    w: tl.tuple, expert: tl.tensor, row: tl.tensor, num_outputs: tl.tensor, k_start: tl.tensor
) -> tl.tensor:
    """For each row, where its values from column `k_start` on are. That is a multiple of RUN."""
    row += tl.cast(expert, tl.int64) * num_outputs
    if w.FORMAT == "fp8":
        return w.values_ptr + (row * w.num_inputs + k_start)
    else:  # noqa: RET505
        return w.values_ptr + (row * tl.cdiv(w.num_inputs, RUN) + k_start // RUN) * (RUN // 4)


@triton.jit
def load_values(
    w: tl.tuple,
    row_ptrs: tl.tensor,
    block: tl.tensor,
    k_left: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """One block of columns, as it is stored. Zeros follow the `k_left` columns that there are."""
    if w.FORMAT == "fp8":
        column = tl.arange(0, BLOCK_K)[None, :]
        ptrs, width = row_ptrs[:, None] + column + block * BLOCK_K, k_left
    else:
        # Triton does not swizzle this tile in shared memory, so strips of 64 bytes limit its bank conflicts.
        WORDS: tl.constexpr = BLOCK_K // 4
        STRIP: tl.constexpr = min(WORDS, 32)
        column = tl.arange(0, WORDS // STRIP)[:, None, None] * STRIP + tl.arange(0, STRIP)[None, None, :]
        ptrs, width = row_ptrs[None, :, None] + column + block * WORDS, tl.cdiv(k_left, RUN) * (RUN // 4)
    values = tl.load(ptrs, eviction_policy=EVICTION) if EVEN_K else tl.load(ptrs, column < width, other=0.0)
    if w.FORMAT != "fp8":
        values = tl.reshape(tl.permute(values, (1, 0, 2)), (row_ptrs.shape[0], WORDS))
    return values


@triton.jit
def in_column_order(nibbles: tl.tuple) -> tl.tensor:
    """Undoes `pack_nibbles`. In a dot operand's layout this only renames registers."""
    ROWS: tl.constexpr = nibbles[0].shape[0]
    WORDS: tl.constexpr = nibbles[0].shape[1]
    joined = tl.join(tl.join(nibbles[0], nibbles[2]), tl.join(nibbles[1], nibbles[3]))
    runs = tl.permute(tl.reshape(joined, (ROWS, WORDS // 16, 4, 2, 2, 2, 2)), (0, 1, 5, 6, 3, 2, 4))
    return tl.reshape(runs, (ROWS, 4 * WORDS))


@triton.jit
def look_up(codes: tl.tensor, VALUES: tl.constexpr) -> tl.tensor:
    result = tl.zeros(codes.shape, tl.float32)
    for code in tl.static_range(16):
        result = tl.where(codes == code, VALUES[code], result)
    return result


@triton.jit
def dequantize_tile(
    w: tl.tuple, values: tl.tensor, index: tl.tensor, places: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    """[rows, BLOCK_K], from `load_values`. `index` is `scale_index` for each row and span.

    It, or a sum over it, must go through `at_true_size`.
    """
    scales = load_by_word(w.scales_ptr, index, places)
    if w.FORMAT == "mxfp4" and dtype == tl.bfloat16:
        scales = ((scales.to(tl.int32) + (126 - MXFP4_SHIFT)) << 7).to(tl.int16).to(dtype, bitcast=True)
    elif w.FORMAT == "mxfp4":
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    if w.zeros_ptr is not None:
        zeros = load_by_word(w.zeros_ptr, index, places).to(tl.int32)
    if w.FORMAT == "fp8":
        tile = (from_fp8(values, dtype).to(tl.float32) * spread(scales, w.SPAN)).to(dtype)
    elif dtype == tl.float32:
        codes = in_column_order((values, values >> 4, values >> 8, values >> 12)) & 15
        if w.FORMAT == "int4":
            tile = (codes - (8 if w.zeros_ptr is None else spread(zeros, w.SPAN))).to(tl.float32)
        else:
            tile = look_up(codes, NF4_VALUES if w.FORMAT == "nf4" else E2M1_VALUES)
        tile *= spread(scales, w.SPAN)
    else:
        BF16: tl.constexpr = dtype.is_bf16()
        UNPACK: tl.constexpr = (
            INT4[BF16] if w.FORMAT == "int4" else NF4[BF16] if w.FORMAT == "nf4" else MXFP4[BF16]
        )
        nibbles = tl.inline_asm_elementwise(
            UNPACK, "=r,=r,=r,=r,r", [values], (tl.int16, tl.int16, tl.int16, tl.int16), True, 2
        )
        tile = in_column_order(nibbles).to(dtype, bitcast=True)
        if w.zeros_ptr is not None:
            minus_zeros = (zeros + (INT4_BASE[BF16] - 0x8000)).to(tl.int16).to(dtype, bitcast=True)
            tile = pairwise(ADD, tile, spread(minus_zeros, w.SPAN))
        elif w.FORMAT == "int4":
            tile = tl.inline_asm_elementwise(CENTER[BF16], "=r,r", [tile], tile.dtype, is_pure=True, pack=2)
        tile = pairwise(MULTIPLY, tile, spread(scales.to(dtype), w.SPAN))
    return tile


@triton.jit
def at_true_size(w: tl.tuple, x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if w.FORMAT == "mxfp4" and dtype == tl.bfloat16:
        return x.to(tl.float32) * 2.0**MXFP4_SHIFT
    else:  # noqa: RET505
        return x


@triton.jit
def pairwise(PTX: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX[a.dtype.is_bf16()], "=r,r,r", [a, b], a.dtype, is_pure=True, pack=2)


@triton.jit
def finished_dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """A dot that has ended before the loop's next turn, because its result is read.

    Triton otherwise lets Hopper's tensor cores run on, while the next tile is unpacked into the registers
    that they are still reading.
    """
    acc = tl.dot(a, b, acc, input_precision="ieee")
    return tl.inline_asm_elementwise("{ mov.b32 $0, $1; }", "=r,r", [acc], tl.float32, is_pure=True, pack=1)


@triton.jit
def quantized_matmul_tile(
    w: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    num_outputs: tl.tensor,
    x_row: tl.tensor,
    x_mask: tl.tensor,
    k_start: tl.tensor,
    k_length: tl.tensor,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """As `matmul_tile`: [rows of the weight, rows of x], over `k_length` columns from `k_start`.

    FP8's float32 scales multiply the sums, so its weights are never rounded again.
    """
    dtype: tl.constexpr = w.x_ptr.dtype.element_ty
    k, spans = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, BLOCK_K // w.SPAN)[None, :] * w.SPAN
    row_ptrs = value_pointers(w, expert, row, num_outputs, k_start)
    x_ptrs = w.x_ptr + (x_row.to(tl.int64) * w.num_inputs + k_start)[None, :] + k
    acc = tl.zeros((row.shape[0], x_row.shape[0]), tl.float32)
    if w.FORMAT == "fp8" and w.GROUP_SIZE == 0:
        last_scales = fp8_scales(w, expert, row, num_outputs, x_row, x_mask, 0)
    places = places_in_words(w, row) if w.WHOLE_WORDS else None
    # With this many scales in a row, loading each word for all four of its rows would cost 5%.
    ONE_LOAD_PER_WORD: tl.constexpr = w.FORMAT == "mxfp4" and w.WHOLE_WORDS and BLOCK_K >= 8 * w.SPAN
    scale_row = tl.min(tl.reshape(row, (row.shape[0] // 4, 4)), 1) if ONE_LOAD_PER_WORD else row
    # With its own num_stages, a loop also pipelines the loads that feed no dot.
    for block in tl.range(tl.cdiv(k_length, BLOCK_K), num_stages=w.NUM_STAGES):
        start = block * BLOCK_K
        values = load_values(w, row_ptrs, block, k_length - start, BLOCK_K, EVEN_K, EVICTION)
        mask = x_mask[None, :] if EVEN_K else x_mask[None, :] & (k < k_length - start)
        x = tl.load(x_ptrs + start, mask, other=0.0)  # [BLOCK_K, rows of x]
        if w.FORMAT != "fp8" or w.SPAN < BLOCK_K:
            index = scale_index(w, expert, scale_row[:, None], num_outputs, k_start + start + spans)
            acc = finished_dot(dequantize_tile(w, values, index, places, dtype), x, acc)
        elif w.GROUP_SIZE > 0:
            scales = fp8_scales(w, expert, row, num_outputs, x_row, x_mask, k_start + start)
            acc += scaled(tl.dot(from_fp8(values, dtype), x, input_precision="ieee"), scales)
        elif w.x_scales_ptr is not None:
            # Hopper's FP8 tensor cores keep only some 14 bits of a sum.
            acc = tl.dot(values, x, acc, max_num_imprecise_acc=BLOCK_K)
        else:
            acc = finished_dot(from_fp8(values, dtype), x, acc)
    if w.FORMAT == "fp8" and w.GROUP_SIZE == 0:
        acc = scaled(acc, last_scales)
    return at_true_size(w, acc, dtype)


@triton.jit
def fp8_scales(
    w: tl.tuple,
    expert: tl.tensor,
    row: tl.tensor,
    num_outputs: tl.tensor,
    x_row: tl.tensor,
    x_mask: tl.tensor,
    k: tl.tensor,
) -> tl.tuple:
    """For the sums over the group that holds column k: the weight's scales, and x's if it has any."""
    scales = tl.load(w.scales_ptr + scale_index(w, expert, row, num_outputs, k))
    if w.x_scales_ptr is None:
        return (scales,)
    else:  # noqa: RET505
        group = k // w.GROUP_SIZE if w.GROUP_SIZE > 0 else 0
        return scales, tl.load(w.x_scales_ptr + group * w.x_rows + x_row, x_mask, other=0.0)


@triton.jit
def scaled(sums: tl.tensor, scales: tl.tuple) -> tl.tensor:
    sums *= scales[0][:, None]
    if len(scales) > 1:
        sums *= scales[1][None, :]
    return sums
