"""Inline PTX that turns 8-bit and 4-bit codes into 16-bit floats, two to a register.

At the speed of an H100's memory, an SM has time for about five instructions for each 4-bit weight. Triton's
own casts go through float32 and the slow conversion unit, and it has no FP8 before Ada. These sequences move
bits into place and use only the half-precision FMA, which every GPU has. A 32-bit operand holds two
neighbouring elements of a tile.
"""

from collections.abc import Callable

import torch
import triton.language as tl

from lorakeet.kernels.quantized import NF4_VALUES


def _bits(value: float, dtype: tl.dtype) -> int:
    rounded = torch.tensor(value, dtype=torch.bfloat16 if dtype.is_bf16() else torch.float16, device="cpu")
    return int(rounded.view(torch.uint16))


def _pair(bits: int) -> str:
    return f"{bits << 16 | bits:#x}"


def _block(registers: str, *instructions: str) -> str:
    return f"{{ .reg .b32 {registers}; {'; '.join(instructions)}; }}"


def _fma(dtype: tl.dtype) -> str:
    return "fma.rn.bf16x2" if dtype.is_bf16() else "fma.rn.f16x2"


def _rebias(dtype: tl.dtype, bias: int) -> str:
    """Sets `factor` to what corrects an exponent with this bias that was moved into the dtype's."""
    return f"mov.b32 factor, {_pair(_bits(2.0 ** (dtype.exponent_bias - bias), dtype))}"


_SET_ZERO = f"mov.b32 zero, {_pair(0x8000)}"
"""Adding -0 makes an FMA a multiplication. bfloat16 has neither mul nor add before Hopper."""
_AND_OR = "0xea"
"""lop3's truth table for (a & b) | c."""


def _multiply(dtype: tl.dtype) -> str:
    return _block("zero", _SET_ZERO, f"{_fma(dtype)} $0, $1, $2, zero")


def _add(dtype: tl.dtype) -> str:
    return _block("one", f"mov.b32 one, {_pair(_bits(1.0, dtype))}", f"{_fma(dtype)} $0, $1, one, $2")


def _center(dtype: tl.dtype) -> str:
    """Subtracts symmetric INT4's zero point. As an operand, the constant would keep Triton from unpacking in
    the dot's layout."""
    steps = [
        f"mov.b32 one, {_pair(_bits(1.0, dtype))}",
        f"mov.b32 t, {_pair(0x8000 + _int4_base(dtype) + 8)}",
    ]
    return _block("one, t", *steps, f"{_fma(dtype)} $0, $1, one, t")


def _e4m3(dtype: tl.dtype) -> str:
    """Two bytes to their values. Each is sign-extended, so one shift places its sign, exponent and mantissa.

    Subnormals stay subnormal until the multiplication, which is exact. NaN gives 480.
    """
    shift = dtype.fp_mantissa_width - 3
    return _block(
        "t, factor, zero",
        _SET_ZERO,
        _rebias(dtype, 7),
        "cvt.u32.u16 t, $1",
        "prmt.b32 t, t, t, 0x9180",
        f"shl.b32 t, t, {shift}",
        f"and.b32 t, t, {_pair(0x8000 | 0x7F << shift)}",
        f"{_fma(dtype)} $0, t, factor, zero",
    )


def _int4_base(dtype: tl.dtype) -> int:
    """The bits of the power of two whose last place counts 1: 128 in bfloat16, and 1024 in float16."""
    return _bits(2.0**dtype.fp_mantissa_width, dtype)


def _int4(dtype: tl.dtype) -> str:
    base, steps = _pair(_int4_base(dtype)), ["mov.b32 t, $4"]
    for nibble in range(4):
        steps += [f"lop3.b32 ${nibble}, t, {_pair(15)}, {base}, {_AND_OR}", "shr.b32 t, t, 4"]
    return _block("t", *steps[:-1])


def _e2m1_unbiased() -> str:
    """To bfloat16, but too small by 2 ** 126, which the scale makes up for.

    One multiplication copies a nibble to two places: one for its sign, and one for its other three bits.
    """
    steps = ["mov.b32 low, $4", "shr.b32 high, $4, 8"]
    for nibble in range(4):
        shift = 4 * (nibble % 2)
        steps += [
            f"and.b32 t, {'high' if nibble > 1 else 'low'}, {_pair(15 << shift)}",
            f"mul.lo.u32 t, t, {(1 << 12 | 1 << 6) >> shift}",
            f"and.b32 ${nibble}, t, {_pair(0x8000 | 7 << 6)}",
        ]
    return _block("low, high, t", *steps)


def _e2m1(dtype: tl.dtype) -> str:
    if dtype.is_bf16():
        return _e2m1_unbiased()
    place, steps = dtype.fp_mantissa_width - 1, [_SET_ZERO, _rebias(dtype, 1), "mov.b32 words, $4"]
    for nibble in range(4):
        shift = place - 4 * nibble
        steps += [
            f"shl.b32 sign, words, {12 - 4 * nibble}",
            f"and.b32 sign, sign, {_pair(0x8000)}",
            f"{'shl' if shift > 0 else 'shr'}.b32 t, words, {abs(shift)}",
            f"lop3.b32 t, t, {_pair(7 << place)}, sign, {_AND_OR}",
            f"{_fma(dtype)} ${nibble}, t, factor, zero",
        ]
    return _block("words, t, sign, factor, zero", *steps)


def _nf4(dtype: tl.dtype) -> str:
    """prmt looks four nibbles up in a table of eight bytes. That is done for each half of NF4's table, and
    each byte of its values; a third prmt chooses the half, by each nibble's top bit."""
    table = [_bits(value, dtype) for value in NF4_VALUES]
    steps = [
        "and.b32 index, $4, 0x77777777",
        "shr.b32 half, $4, 1",
        f"lop3.b32 half, half, 0x44444444, 0x32103210, {_AND_OR}",
    ]
    for word in "ab":
        for byte, name in enumerate(["low", "high"]):
            entries = bytes(bits >> 8 * byte & 0xFF for bits in table)
            quads = [f"{int.from_bytes(entries[start : start + 4], 'little'):#x}" for start in (0, 4, 8, 12)]
            steps += [
                f"prmt.b32 t, {quads[0]}, {quads[1]}, index",
                f"prmt.b32 {name}, {quads[2]}, {quads[3]}, index",
                f"prmt.b32 {name}, t, {name}, half",
            ]
        steps += [f"prmt.b32 {word}01, low, high, 0x5140", f"prmt.b32 {word}23, low, high, 0x7362"]
        steps += ["shr.b32 index, index, 16", "shr.b32 half, half, 16"] if word == "a" else []
    for nibble, pair in enumerate(["01", "01", "23", "23"]):
        steps.append(f"prmt.b32 ${nibble}, a{pair}, b{pair}, {'0x7632' if nibble % 2 else '0x5410'}")
    return _block("index, half, t, low, high, a01, a23, b01, b23", *steps)


def _for_both(make: Callable[[tl.dtype], object]) -> tl.constexpr:
    return tl.constexpr((make(tl.float16), make(tl.bfloat16)))


# Each is indexed by `dtype.is_bf16()`. Import them by name: only then does Triton's cache see them change.
MULTIPLY, ADD, CENTER, E4M3, INT4_BASE = map(_for_both, (_multiply, _add, _center, _e4m3, _int4_base))
INT4, MXFP4, NF4 = map(_for_both, (_int4, _e2m1, _nf4))
"""Two words, $4, to the values of their four nibbles, $0 to $3. INT4's are too large by INT4_BASE, and
MXFP4's in bfloat16 are too small."""
