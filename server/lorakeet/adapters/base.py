"""What packing needs of the base model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lorakeet.adapters.factors import LoraWeights
from lorakeet.kernels.backend import Linear
from lorakeet.models.layout import Stack
from lorakeet.models.weights import Weights, cut


@dataclass(frozen=True)
class BaseModelView:
    weights: Weights
    linears: dict[int, Linear] = field(default_factory=dict)
    stream: torch.cuda.Stream | None = None
    """Work on the device goes beside the steps."""

    def squared_row_norms(self, stack: Stack, modules: dict[str, LoraWeights]) -> Tensor:
        """Of the rows of this rank's share of a stack, once it is adapted."""
        weight = self.linears[stack.entry].weight
        with torch.cuda.StreamContext(self.stream):
            rows = (weight.mT if stack.transposed else weight).flatten(0, -2)
            squared_norms = []
            for part, own in zip(
                stack.parts, rows.split([len(part.rows) for part in stack.parts]), strict=True
            ):
                if factors := modules.get(part.module):
                    a, b = cut(factors.a.values().T, part.columns).T, cut(factors.b.values(), part.rows)
                    squared_norms.append(squared_row_norms(own, a, b, factors.scale))
                else:
                    squared_norms.append(own.new_ones(len(own), dtype=torch.float32))
            return torch.cat(squared_norms).cpu()

    def bias(self, stack: Stack) -> Tensor | None:
        bias = self.linears[stack.entry].bias
        with torch.cuda.StreamContext(self.stream):
            return None if bias is None else bias.cpu().float()


def squared_row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of the rows of weight + scale * b @ a, without making that matrix."""
    a, b = a.to(weight.device), b.to(weight.device).float() * scale
    crossed = (weight @ a.to(weight.dtype).T).float()
    own = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square()
    return torch.add(own, ((2 * crossed + b @ (a.float() @ a.float().T)) * b).sum(1))
