"""The arithmetic of one head that decode and prefill share."""

import triton
import triton.language as tl

from lorakeet.kernels.triton.elementwise import apply_activation


@triton.jit
def l2_normalize(x: tl.tensor) -> tl.tensor:
    """Along the last dimension."""
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + 1e-6)


@triton.jit
def log_decay(a: tl.tensor, decay_rate: tl.tensor, dt_bias: tl.tensor) -> tl.tensor:
    x = a + dt_bias
    return -decay_rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))))


@triton.jit
def gated_norm(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """RMSNorm along the last dimension, times silu(z)."""
    inverse_rms = tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) / SIZE + eps)
    return x * inverse_rms * weight * apply_activation(z, "silu")
