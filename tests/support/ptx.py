"""Runs the kernels' inline PTX in Triton's interpreter, which has none. So the tests run the same
instructions as a GPU. They are implemented as NVIDIA's PTX ISA describes them."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime.interpreter import TensorHandle, _get_np_dtype


def _prmt(a, b, selectors):
    """Each nibble of the selector's low half picks a byte of b:a. Its top bit asks for that byte's sign."""
    source, result = b.astype(np.uint64) << np.uint64(32) | a, np.uint32(0)
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (source >> (selector & 7) * 8 & 0xFF).astype(np.uint32)
        result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


def _lop3(a, b, c, table):
    rows = (row for row in range(8) if table.item() >> row & 1)
    terms = ((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
    return functools.reduce(np.bitwise_or, terms)


def _fma(dtype, *operands):
    a, b, c = (torch.from_numpy(x.view(np.int16).copy()).view(dtype).double().view(-1, 2) for x in operands)
    return (a * b + c).to(dtype).view(torch.int32).numpy().view(np.uint32).ravel()


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "cvt.u32.u16": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "mul.lo.u32": np.multiply,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "fma.rn.f16x2": functools.partial(_fma, torch.float16),
    "fma.rn.bf16x2": functools.partial(_fma, torch.bfloat16),
}


def run_inline_asm(asm, constraints, inputs, output_types, is_pure, pack):
    """Takes the place of the interpreter's `create_inline_asm`. Neighbours in a row share a register."""
    registers = {
        f"${len(output_types) + index}": value.data.ravel()
        .view(f"u{pack * value.data.itemsize}")
        .astype(np.uint32)
        for index, value in enumerate(inputs)
    }
    for name, operands in re.findall(r"[;{] ([a-z][\w.]+) ([^;]+)", asm):
        target, *sources = operands.split(", ")
        values = [np.array([int(x, 0)], np.uint32) if x[0].isdigit() else registers[x] for x in sources]
        registers[target] = _INSTRUCTIONS[name](*values)

    def get_result(index):
        dtype = output_types[index].scalar
        data = registers[f"${index}"].view(_get_np_dtype(dtype))
        return TensorHandle(data.reshape(inputs[0].data.shape), dtype)

    return SimpleNamespace(get_result=get_result)
