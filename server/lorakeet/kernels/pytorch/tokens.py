"""From tokens to rows of a table."""

import torch
from torch import Tensor


def resolve(tokens: Tensor, sampled_tokens: Tensor) -> Tensor:
    """Fills in those that the previous step drew (see `Batch.tokens`)."""
    return torch.where(tokens < 0, sampled_tokens[(-1 - tokens).clamp(min=0)], tokens)


def look_up(table: Tensor, rows: Tensor) -> Tensor:
    """Rows outside the table give zeros."""
    inside = (rows >= 0) & (rows < len(table))
    return table[rows * inside] * inside[:, None]
