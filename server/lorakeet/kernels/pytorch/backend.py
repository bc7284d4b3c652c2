"""The PyTorch back end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lorakeet.kernels.backend import BackendConfig, GraphKey, SamplingMetadata
from lorakeet.kernels.batch import Batch
from lorakeet.kernels.pytorch import sampling
from lorakeet.kernels.pytorch.ops import TorchOps


class TorchBackend:
    name = "torch"
    graphs: Sequence[GraphKey] = ()

    def __init__(self, capacity: BackendConfig) -> None:
        self._capacity = capacity
        self.sampled_tokens = torch.zeros(capacity.sequences, dtype=torch.int64, device=capacity.device)
        self.pool = torch.empty(capacity.pool_bytes, dtype=torch.uint8, device=capacity.device)

    def graph_for(self, batch: Batch) -> None:
        return None

    def begin(self, batch: Batch, graph: GraphKey | None = None) -> TorchOps:
        return TorchOps(batch, self._capacity, self.sampled_tokens, self.pool)

    def compiling(self, threads: int) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self._capacity.device)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        return sampling.sample(logits, metadata)
