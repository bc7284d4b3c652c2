"""What lets one kernel run into the next.

From Hopper on, a kernel can start before the one ahead of it has ended (programmatic dependent launch).
A decode step is some 300 short kernels, so the gaps between them add up. Kernels with `PDL` set call
`pdl_wait` before they touch anything that an earlier kernel of the step writes or reads. Weights and
the batch's tables stand still during a step, and may be read before it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor, size_bytes: tl.tensor) -> None:
    """Starts to bring a stretch at each address into L2. Both must be multiples of 16. Hopper and later."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [addresses.to(tl.int64), size_bytes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def load_partials(
    addends: tl.tensor, offsets: tl.tensor, mask: tl.tensor, stride: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """Loads from a product that comes as several terms, and adds them in a fixed order."""
    total = tl.load(addends + offsets, mask, other=0.0).to(tl.float32)
    for term in tl.static_range(1, TERMS):
        total += tl.load(addends + term * stride + offsets, mask, other=0.0).to(tl.float32)
    return total
