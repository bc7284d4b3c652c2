"""Random weights in each of the layouts of `kernels.quantized`."""

import torch

from lorakeet.kernels.quantized import Fp8Weight, Int4Weight, Mxfp4Weight, Nf4Weight, pack_nibbles, to_fp8


def random_weight(kind, shape, dtype, group_size=32, rows_per_scale=1, zeros=False, input_order=False):
    """`kind` is fp8, int4, mxfp4 or nf4. The outputs are about as large as the inputs."""
    *experts, num_outputs, num_inputs = shape
    scale_shape = (*experts, -(-num_inputs // group_size), -(-num_outputs // rows_per_scale))
    scales = (torch.rand(scale_shape) + 0.5) * num_inputs**-0.5
    common = {"shape": tuple(shape), "group_size": group_size}
    if kind == "fp8":
        values = to_fp8(torch.randn(shape) * 100)
        return Fp8Weight(**common, values=values, scales=scales / 100, rows_per_scale=rows_per_scale)
    common["values"] = pack_nibbles(torch.randint(16, shape))
    if kind == "mxfp4":
        return Mxfp4Weight(**common, scales=((scales / 3).log2() + 127).round().byte())
    if kind == "nf4":
        return Nf4Weight(**common, scales=(scales * 2).to(dtype))
    return Int4Weight(
        **common,
        scales=(scales / 5).to(dtype),
        zeros=torch.randint(5, 12, scale_shape, dtype=torch.uint8) if zeros else None,
        input_order=torch.rand(*experts, num_inputs).argsort().int() if input_order else None,
    )
