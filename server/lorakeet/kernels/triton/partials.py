"""Split-K: each split's share of a matmul's inputs, and the sum of their results, `backend.Partials`."""

import triton
import triton.language as tl


@triton.jit
def k_range(split: tl.tensor, split_k: tl.tensor, num_inputs: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tuple:
    """The split's first input and their number, which is 0 or less if the splits before it took them all."""
    span = tl.cdiv(num_inputs, split_k * BLOCK_K) * BLOCK_K
    start = split * span
    return start, tl.minimum(span, num_inputs - start)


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
