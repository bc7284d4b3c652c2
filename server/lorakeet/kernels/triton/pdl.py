"""Programmatic dependent launch (PDL): from Hopper on, a kernel can start before the previous one has ended.

A decode step is some 300 short kernels, so the gaps between them add up. A kernel that takes `PDL` must call
`pdl_wait` before it touches anything that an earlier kernel of the step writes or reads. Weights, adapters
and the batch's metadata are constant during a step, and may be read before the wait.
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
def prefetch_l2(ptrs: tl.tensor, num_elements: tl.tensor) -> None:
    """Starts to load `num_elements` at each pointer into L2.

    Both must be 16-byte aligned. Hopper or later.
    """
    size_bytes = num_elements * (ptrs.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [ptrs.to(tl.int64), size_bytes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_l2_line(ptrs: tl.tensor) -> None:
    """Starts to load the cache line at each pointer, which needs no alignment."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [ptrs.to(tl.int64)], dtype=tl.int32, is_pure=False, pack=1
    )
