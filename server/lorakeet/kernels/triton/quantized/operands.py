"""Describes a quantized weight to the kernels, and fits a launch config to it."""

import math

import triton.language as tl
from msgspec import structs
from torch import Tensor

from lorakeet.kernels.quantized import RUN, Fp8Weight, Int4Weight, Mxfp4Weight, Nf4Weight, QuantizedWeight
from lorakeet.kernels.triton.launch_config import LaunchConfig
from lorakeet.kernels.triton.quantized.fp8 import as_bytes
from lorakeet.kernels.triton.quantized.inputs import Fp8Input
from lorakeet.kernels.triton.quantized.tiles import Operands

_FORMATS = {Fp8Weight: "fp8", Int4Weight: "int4", Mxfp4Weight: "mxfp4", Nf4Weight: "nf4"}
_MAX_SPANS = 8
"""Scales in one row of a tile. More would crowd the weights out of shared memory."""


def config_kind(weight: QuantizedWeight) -> str:
    """Its part of a launch config's name, with a 16-bit input."""
    return "fp8" if isinstance(weight, Fp8Weight) else "4bit"


def stored_inputs(weight: QuantizedWeight) -> int:
    order = weight.input_order if isinstance(weight, Int4Weight) else None
    return (weight if order is None else order).shape[-1]


def _group_size(weight: QuantizedWeight) -> int:
    return weight.group_size if weight.scales.shape[-2] > 1 else 0


def fitted(config: LaunchConfig, weight: QuantizedWeight, element_size: int) -> LaunchConfig:
    """Narrows the tile for small groups. An FP8 tile should lie in one group, so that its sums are scaled."""
    config = config.for_dtype(element_size, "block_k")
    span = math.gcd(config.block_k, _group_size(weight))
    widest, narrowest = (span, 32) if isinstance(weight, Fp8Weight) else (span * _MAX_SPANS, RUN)
    block_k = max(min(config.block_k, widest), narrowest)
    # Half as wide a tile takes twice as many loads in flight.
    num_stages = 2 * config.num_stages - 1 if block_k < config.block_k else config.num_stages
    if block_k > span * _MAX_SPANS:
        num_stages = 1
    return structs.replace(config, block_k=block_k, num_stages=num_stages)


def operands(weight: QuantizedWeight, x: Tensor | Fp8Input, config: LaunchConfig) -> Operands:
    group_size = _group_size(weight)
    values, x_scales, x_rows = (x, None, None) if isinstance(x, Tensor) else x[:3]
    return Operands(
        x_ptr=values,
        x_scales_ptr=x_scales,
        x_rows=x_rows,
        values_ptr=as_bytes(weight.values) if isinstance(x, Tensor) else weight.values,
        scales_ptr=weight.scales,
        zeros_ptr=weight.zeros if isinstance(weight, Int4Weight) else None,
        num_inputs=stored_inputs(weight),
        FORMAT=tl.constexpr(_FORMATS[type(weight)]),
        GROUP_SIZE=tl.constexpr(group_size),
        SPAN=tl.constexpr(math.gcd(config.block_k, group_size)),
        ROWS_PER_SCALE=tl.constexpr(weight.rows_per_scale if isinstance(weight, Fp8Weight) else 1),
        WHOLE_WORDS=tl.constexpr(weight.scales.shape[-1] % 8 == 0),
        NUM_STAGES=tl.constexpr(config.num_stages),
    )
