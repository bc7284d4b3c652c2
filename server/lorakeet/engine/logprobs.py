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

    @classmethod
    def compute(cls, logits: Tensor, token_ids: Tensor, num_top: int) -> Self:
        logprobs = logits.log_softmax(-1, dtype=torch.float32).nan_to_num_(_MIN_LOGPROB, 0, _MIN_LOGPROB)
        top, top_token_ids = logprobs.topk(min(num_top, logits.shape[1]))
        # A row that could not be sampled has a negative id.
        chosen = logprobs.gather(1, token_ids.clamp(min=0)[:, None])[:, 0]
        return cls(*(values.to("cpu", non_blocking=True) for values in (chosen, top_token_ids, top)))

    def read(self, num_top: list[int]) -> list[Logprobs]:
        rows = zip(self.chosen.tolist(), self.top_token_ids.tolist(), self.top.tolist(), num_top, strict=True)
        return [Logprobs(chosen, list(zip(ids[:n], top[:n], strict=True))) for chosen, ids, top, n in rows]
