"""Embedding look-ups."""

import torch
from torch import Tensor


def resolve_token_ids(token_ids: Tensor, sampled_tokens: Tensor) -> Tensor:
    """Replaces the references to the previous step's sampled tokens (see `Batch.token_ids`)."""
    return torch.where(token_ids < 0, sampled_tokens[(-1 - token_ids).clamp(min=0)], token_ids)


def look_up(table: Tensor, rows: Tensor) -> Tensor:
    """Rows outside the table give zeros."""
    inside = (rows >= 0) & (rows < len(table))
    return table[rows * inside] * inside[:, None]
