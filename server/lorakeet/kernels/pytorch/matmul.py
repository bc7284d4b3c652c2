"""The base model's matmuls."""

from torch import Tensor
from torch.nn import functional


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias."""
    return functional.linear(x, weight, bias)
