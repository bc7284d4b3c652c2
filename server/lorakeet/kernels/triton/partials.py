"""Reading a matmul's result that comes as `backend.Partials`."""

import triton
import triton.language as tl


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
