"""Changes to Triton's interpreter: it does work that these tests do not need, and lacks some that they do."""

import dataclasses

import numpy as np
import torch
from triton.runtime import interpreter

from lorakeet.kernels.quantized import FP8, to_fp8
from tests.support.ptx import run_inline_asm


def speed_up():
    """It works out whether each sum overflows, and then drops the answer. And it patches the language again
    for each call of a kernel's helper, though the launch has done so."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        # Triton's own helpers see the language under another name than ours do.
        if (key := "tl" in function.__globals__) in patched:
            return None
        patched.add(key)
        return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def complete():
    """Adds inline PTX, and torch's conversions of FP8: its own neither round to even nor saturate."""
    interpreter.interpreter_builder.create_inline_asm = run_inline_asm
    convert = interpreter._convert_float

    def convert_fp8(data, source, target, rounding):
        if source.is_fp8e4nv() and target.is_fp16():
            return torch.from_numpy(np.ascontiguousarray(data)).view(FP8).half().numpy()
        if source.is_fp32() and target.is_fp8e4nv():
            return to_fp8(torch.from_numpy(data)).view(torch.uint8).numpy()
        return convert(data, source, target, rounding)

    interpreter._convert_float = convert_fp8
