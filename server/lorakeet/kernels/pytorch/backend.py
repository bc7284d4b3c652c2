"""The PyTorch back end."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lorakeet.kernels.backend import BackendConfig, GraphKey
from lorakeet.kernels.batch import Batch
from lorakeet.kernels.pytorch import sampling
from lorakeet.kernels.pytorch.ops import TorchOps
from lorakeet.kernels.sampling import SamplingMetadata


class TorchBackend:
    name = "torch"
    graph_keys: Sequence[GraphKey] = ()

    def __init__(self, config: BackendConfig) -> None:
        self._config = config
        self.sampled_tokens = torch.zeros(config.max_num_seqs, dtype=torch.int64, device=config.device)
        self.pool = torch.empty(config.pool_bytes, dtype=torch.uint8, device=config.device)

    def graph_key(self, batch: Batch) -> None:
        return None

    def prepare(self, batch: Batch, graph: GraphKey | None = None) -> TorchOps:
        return TorchOps(batch, self._config, self.sampled_tokens, self.pool)

    def compile_only(self, threads: int) -> AbstractContextManager[None]:
        return nullcontext()

    def upload(self, values: Tensor) -> Tensor:
        return values.to(self._config.device)

    def sample(self, logits: Tensor, metadata: SamplingMetadata, token_counts: Tensor) -> Tensor:
        return self.sampled_tokens[: len(logits)].copy_(sampling.sample(logits, metadata, token_counts))
