"""Reading a matmul's result that comes as `backend.Partials`."""

import triton
import triton.language as tl

from lorakeet.kernels.backend import Partials


def summed(partials: Partials) -> Partials:
    """As one partial, for the prefill kernels that read only one. A quantized matmul of few rows has more."""
    return partials if len(partials) == 1 else partials.sum(0, keepdim=True)


@triton.jit
def load_partials(
    partials_ptr: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    stride: tl.tensor,
    NUM_PARTIALS: tl.constexpr,
) -> tl.tensor:
    """Their float32 sum. The order is fixed, so the same batch gives the same bits."""
    total = tl.load(partials_ptr + offsets, mask, other=0.0).to(tl.float32)
    for index in tl.static_range(1, NUM_PARTIALS):
        total += tl.load(partials_ptr + index * stride + offsets, mask, other=0.0).to(tl.float32)
    return total
