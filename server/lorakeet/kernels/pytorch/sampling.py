"""Choosing tokens."""

import torch
from torch import Tensor

from lorakeet.kernels.backend import SamplingMetadata


def sample(logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    tokens = logits.argmax(-1)
    for row in metadata.temperature.nonzero().flatten().tolist():
        weights = ((logits[row].float() - logits[row, tokens[row]]) / metadata.temperature[row]).exp()
        # A race of exponential clocks draws in proportion to the weights. A winner with too much weight
        # above it is outside the nucleus, as is everything below it, and the race is run again.
        seed = int(metadata.seed[row])
        limit = metadata.top_p[row] * weights.sum()
        running = weights * (weights >= metadata.min_p[row])
        while running.nan_to_num().any():
            # Each race has a seed of its own, so that the row's padded width changes nothing.
            generator = torch.Generator(logits.device).manual_seed(seed := hash((seed, 1)))
            tokens[row] = (running / torch.empty_like(running).exponential_(generator=generator)).argmax()
            running *= running > weights[tokens[row]]
            if running.sum() < limit:
                break
    return tokens
