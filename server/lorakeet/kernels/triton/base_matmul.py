"""A base matmul with no LoRA in it: chooses the route for a weight's format and a number of rows.

unquantized                          cuBLAS
FP8 with FP8 arithmetic, 65 rows on  W8A8: `torch._scaled_mm`, or else our kernel
other, up to 256 rows                our kernel, which unpacks the weight in registers
other, more rows                     the weight is dequantized to a temporary, for cuBLAS
"""

import torch
import triton
from torch import Tensor

from lorakeet.kernels.backend import Linear, Partials
from lorakeet.kernels.quantized import Fp8Weight, MixedWeight, QuantizedWeight, Weight
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.matmul import block_m_for, choose_split_k, launch_quantized
from lorakeet.kernels.triton.quantized import library
from lorakeet.kernels.triton.quantized.inputs import Fp8Input, input_for, takes_fp8_input
from lorakeet.kernels.triton.quantized.operands import config_kind, fitted

MAX_W8A16_ROWS = 64
"""Up to here a matmul is bound by memory, so rounding its input would gain little."""
MAX_UNPACKING_ROWS = 256
"""Our kernel unpacks a weight again for each tile of rows. Beyond this, doing so once costs less."""


def is_w8a8(gpu: Gpu, weight: Weight, num_rows: int, dtype: torch.dtype) -> bool:
    return num_rows > MAX_W8A16_ROWS and takes_fp8_input(gpu, weight, dtype)


def count_partials(gpu: Gpu, x: Tensor, weight: Weight) -> int:
    if not (isinstance(weight, QuantizedWeight) and (config := _kernel_config(gpu, x, weight))):
        return 1
    return _split_k(gpu, config, x, weight)


def _split_k(gpu: Gpu, config: LaunchConfig, x: Tensor, weight: QuantizedWeight) -> int:
    """Constant between powers of two of rows, so that warm-up compiles the next kernel for every count."""
    if len(x) > MAX_UNPACKING_ROWS:
        return 1
    return choose_split_k(gpu, config, weight.shape, triton.cdiv(block_m_for(len(x)), config.block_m))


def multiply(
    gpu: Gpu, x: Tensor, linear: Linear, out: Partials | None = None, fp8_x: Fp8Input | None = None
) -> Partials:
    """`out` has `count_partials` partials. `fp8_x` is x in FP8, if an earlier kernel has made that."""
    weight, bias = linear.weight, linear.bias
    if isinstance(weight, Tensor):
        return _cublas(x, weight, bias, None if out is None else out[0])[None]
    if not isinstance(weight, MixedWeight):
        return _multiply_quantized(gpu, x, weight, bias, out, fp8_x)
    out, start = x.new_empty(1, len(x), len(weight)) if out is None else out, 0
    for piece in weight.pieces:
        columns = slice(start, start := start + len(piece))
        piece_bias = None if bias is None else bias[columns]
        if isinstance(piece, Tensor):
            _cublas(x, piece, piece_bias, out[0, :, columns])
        else:
            _multiply_quantized(gpu, x, piece, piece_bias, out[:, :, columns], None)
    return out


def _cublas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _kernel_config(gpu: Gpu, x: Tensor, weight: QuantizedWeight) -> LaunchConfig | None:
    """None where a library multiplies."""
    if isinstance(weight, Fp8Weight) and is_w8a8(gpu, weight, len(x), x.dtype):
        name = None if library.has_scaled_mm(weight, x.dtype) else "unfused_w8a8/128"
    elif len(x) <= MAX_UNPACKING_ROWS:
        name = f"unfused_{config_kind(weight)}/{min(block_m_for(len(x)), 128)}"
    else:
        name = None
    return fitted(gpu.config(name), weight, x.element_size()) if name else None


def _multiply_quantized(
    gpu: Gpu,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    out: Partials | None,
    fp8_x: Fp8Input | None,
) -> Partials:
    config = _kernel_config(gpu, x, weight)
    base_x = input_for(gpu, x, weight, is_w8a8(gpu, weight, len(x), x.dtype), fp8_x)
    if config:
        out = x.new_empty(_split_k(gpu, config, x, weight), len(x), len(weight)) if out is None else out
        launch_quantized(gpu, config, config.block_m, base_x, weight, bias, out)
        return out
    if isinstance(base_x, Tensor):
        matrix = library.dequantize(gpu, weight, base_x)
        return _cublas(base_x, matrix, bias, None if out is None else out[0])[None]
    assert isinstance(weight, Fp8Weight)
    return _scaled_mm(base_x, x, weight, bias, out)


def _scaled_mm(
    fp8_x: Fp8Input, x: Tensor, weight: Fp8Weight, bias: Tensor | None, out: Partials | None
) -> Partials:
    if out is not None and out.is_contiguous() and fp8_x.padded_rows == len(x):
        return library.scaled_mm(fp8_x, weight, bias, x.dtype, out[0])[None]
    result = library.scaled_mm(fp8_x, weight, bias, x.dtype)[: len(x)][None]
    return result if out is None else out.copy_(result)
