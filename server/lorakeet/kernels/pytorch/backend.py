"""The PyTorch back end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lorakeet.kernels.backend import Capacity, Draws, Graph
from lorakeet.kernels.batch import Batch
from lorakeet.kernels.pytorch import sampling
from lorakeet.kernels.pytorch.step import TorchStep


class TorchBackend:
    name = "torch"
    graphs: Sequence[Graph] = ()

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.drawn = torch.zeros(capacity.sequences, dtype=torch.int64, device=capacity.device)
        self.pool = torch.empty(capacity.pool_bytes, dtype=torch.uint8, device=capacity.device)

    def graph_for(self, batch: Batch) -> None:
        return None

    def begin(self, batch: Batch, graph: Graph | None = None) -> TorchStep:
        return TorchStep(batch, self._capacity, self.drawn, self.pool)

    def compiling(self, threads: int) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self._capacity.device)

    def draw(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.draw(logits, draws)
