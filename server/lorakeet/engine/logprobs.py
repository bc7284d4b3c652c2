"""Log-probabilities of sampled tokens and of prompts."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lorakeet.engine.messages import Logprobs

_MIN_LOGPROB = -9999.0


@dataclass(frozen=True)
class LogprobsTensors:
    """Host tensors that are still being copied from the device. Wait for the device before `read`."""

    chosen: Tensor
    top_token_ids: Tensor
    top: Tensor
    ranks: Tensor | None = None

    @classmethod
    def compute(
        cls, logits: Tensor, token_ids: Tensor, num_top: int, *, normalize: bool, with_ranks: bool = False
    ) -> Self:
        """Without `normalize`, the values are the logits themselves."""
        values = logits.log_softmax(-1, dtype=torch.float32) if normalize else logits.float()
        top, top_token_ids = values.topk(min(num_top, logits.shape[1]))
        # A row that could not be sampled has a negative id.
        chosen = values.gather(1, token_ids.clamp(min=0)[:, None])
        results = [_finite(chosen[:, 0]), top_token_ids, _finite(top)]
        if with_ranks:
            results.append((values > chosen).sum(1) + 1)
        return cls(*(result.to("cpu", non_blocking=True) for result in results))

    def read(self, num_top: list[int]) -> list[Logprobs]:
        ranks = [0] * len(num_top) if self.ranks is None else self.ranks.tolist()
        columns = self.chosen.tolist(), self.top_token_ids.tolist(), self.top.tolist(), ranks, num_top
        return [
            Logprobs(chosen, list(zip(ids[:n], top[:n], strict=True)), rank)
            for chosen, ids, top, rank, n in zip(*columns, strict=True)
        ]


def _finite(values: Tensor) -> Tensor:
    """JSON has no infinity."""
    return values.nan_to_num(nan=_MIN_LOGPROB, posinf=0, neginf=_MIN_LOGPROB)
