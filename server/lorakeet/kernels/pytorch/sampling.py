"""Penalties, biases, grammar masks and sampling, one row at a time."""

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.sampling import IN_OUTPUT, INVALID_TOKEN, SamplingMetadata, SamplingRow

_FLOAT_MAX = torch.finfo(torch.float32).max


def sample(logits: Tensor, metadata: SamplingMetadata, token_counts: Tensor) -> Tensor:
    row_maxima, tokens = logits.max(-1)
    valid = (row_maxima < torch.inf).tolist()
    for index, row in enumerate(map(SamplingRow._make, metadata.rows.tolist())):
        if not valid[index]:
            tokens[index] = INVALID_TOKEN
        elif row != SamplingRow():
            tokens[index] = token = _sample_row(_process(logits[index], row, metadata, token_counts), row)
            if row.counts_row >= 0:
                token_counts[row.counts_row, token] += IN_OUTPUT
    return tokens


def _process(logits: Tensor, row: SamplingRow, metadata: SamplingMetadata, token_counts: Tensor) -> Tensor:
    logits, device = logits.to(torch.float32, copy=True), logits.device
    if row.counts_row >= 0:
        counts = token_counts[row.counts_row, : len(logits)]
        seen = counts.nonzero()[:, 0]
        values, generated = logits[seen], counts[seen] // IN_OUTPUT
        values = torch.where(values > 0, values / row.repetition_penalty, values * row.repetition_penalty)
        penalties = row.presence_penalty * (generated > 0) + row.frequency_penalty * generated
        logits[seen] = values.nan_to_num_() - penalties
    if row.bias_start < row.bias_end:
        token_ids, biases = (
            torch.from_numpy(column[row.bias_start : row.bias_end]).to(device)
            for column in (metadata.bias_token_ids, metadata.bias_values)
        )
        logits.index_add_(0, token_ids, biases).clamp_(max=_FLOAT_MAX)
    if row.bitmask_row >= 0:
        words = metadata.bitmasks[row.bitmask_row].view(np.uint8)
        allowed = torch.from_numpy(np.unpackbits(words, count=len(logits), bitorder="little")).to(device)
        # An allowed token must outrank every forbidden one, even if min_tokens has banned it.
        logits.clamp_(min=-_FLOAT_MAX).masked_fill_(allowed == 0, -torch.inf)
    return logits


def _sample_row(logits: Tensor, row: SamplingRow) -> int:
    token = int(logits.argmax())
    if not row.temperature:
        return token
    weights = ((logits - logits[token]) / row.temperature).exp()
    if 0 < row.top_k < len(logits):
        weights *= logits >= logits.topk(row.top_k).values[-1]
    nucleus_weight = row.top_p * weights.sum()
    candidates, seed = weights * (weights >= row.min_p), row.seed
    # The largest of weight / Exp(1) is a sample in proportion to the weights. If the tokens above it already
    # weigh top_p, it is outside the nucleus, as is everything below it, and those above are sampled again.
    while candidates.nan_to_num().any():
        # Each round has its own seed, so that padding the row for another request's vocabulary changes
        # nothing.
        generator = torch.Generator(logits.device).manual_seed(seed := hash((seed, 1)))
        token = int((candidates / torch.empty_like(candidates).exponential_(generator=generator)).argmax())
        candidates *= candidates > weights[token]
        if candidates.sum() < nucleus_weight:
            break
    return token
