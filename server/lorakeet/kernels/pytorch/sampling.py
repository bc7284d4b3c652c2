"""Penalties, biases, grammar masks and sampling, one row at a time."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.sampling import IN_OUTPUT, INVALID_TOKEN, SamplingMetadata, SamplingRow

_FLOAT_MAX = torch.finfo(torch.float32).max
_BLOCK = 128
_TINY = 1e-30
_MIN_EXPONENT = -87.0
"""Below this, exp gives subnormal numbers, which are slow. No such token would ever be sampled."""


def sample(logits: Tensor, metadata: SamplingMetadata, token_counts: Tensor) -> Tensor:
    valid = (logits.amax(-1) < torch.inf).tolist()
    tokens = []
    for index, row in enumerate(map(SamplingRow._make, metadata.rows.tolist())):
        if not valid[index]:
            tokens.append(INVALID_TOKEN)
            continue
        tokens.append(_sample_row(_process(logits[index], row, metadata, token_counts), row))
        if row.counts_row >= 0:
            token_counts[row.counts_row, tokens[-1]] += IN_OUTPUT
    return torch.tensor(tokens, device=logits.device)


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
    """Overwrites the logits."""
    if not row.temperature or (row_max := float(logits.amax())) == -torch.inf:
        return int(logits.cpu().numpy().argmax())
    dropped = logits < logits.topk(row.top_k).values[-1] if 0 < row.top_k < len(logits) else None
    scaled = logits.sub_(row_max).div_(row.temperature)
    weights = torch.threshold_(scaled, _MIN_EXPONENT, -torch.inf).exp_()
    if dropped is not None:
        weights.masked_fill_(dropped, 0)
    nucleus_weight = row.top_p * float(weights.sum())
    candidates = functional.pad(weights, (0, -len(weights) % _BLOCK))
    if row.min_p:
        candidates.masked_fill_(candidates < row.min_p, 0)
    # If the tokens above a sample already weigh top_p, it is outside the nucleus, as is everything below it,
    # and those above are sampled again.
    for attempt in itertools.count():
        token = _sample_in_proportion(candidates, seed=(row.seed % 2**64, attempt))
        if row.top_p == 1:
            break
        weight_above = float(torch.threshold_(candidates, float(candidates[token]), 0).sum())
        if weight_above < nucleus_weight or not weight_above:
            break
    return token


def _sample_in_proportion(weights: Tensor, seed: tuple[int, int]) -> int:
    """The largest of weight / Exp(1) is a sample in proportion to the weights.

    That picks a block of tokens, and then a token in it, so a row needs few random numbers. Unlike a search
    of the cumulative sum, it seldom changes with the last bits of the weights, which vary with the batch. Nor
    do blocks of zeros at the end, the padding for another request's vocabulary, change it.
    """
    blocks = weights.view(-1, _BLOCK)
    noise = np.random.default_rng(seed).standard_exponential(_BLOCK + len(blocks)) + _TINY
    block = int((blocks.sum(1).cpu().numpy() / noise[_BLOCK:]).argmax())
    return block * _BLOCK + int((blocks[block].cpu().numpy() / noise[:_BLOCK]).argmax())


def processed_logits(
    logits: Tensor,
    indices: list[int],
    metadata: SamplingMetadata,
    token_counts: Tensor,
    upload: Callable[[Tensor], Tensor],
) -> Tensor:
    """Some rows' logits as they are sampled: over the temperature, and -inf for the tokens that are cut off.

    Both back ends use this for --logprobs-mode processed_logprobs. Only top-k and top-p cost a sort.
    """
    rows = metadata.rows[indices]
    out = logits[upload(torch.tensor(indices))].float()
    for at, row in enumerate(map(SamplingRow._make, rows.tolist())):
        if row.counts_row >= 0 or row.bias_start < row.bias_end or row.bitmask_row >= 0:
            out[at] = _process(out[at], row, metadata, token_counts)

    def column(name: str, neutral: float) -> Tensor:
        """A greedy row is neither scaled nor cut."""
        values = np.where(rows["temperature"] > 0, rows[name], neutral).astype(np.float32)
        return upload(torch.from_numpy(values))[:, None]

    out /= column("temperature", 1)
    cutoff = out.amax(1, keepdim=True) + column("min_p", 0).log()
    if rows["top_k"].any() or (rows["top_p"] < 1).any():
        ordered = out.sort(descending=True).values
        # A top_k of 0 gives the last token.
        kth = ordered.gather(1, (column("top_k", 0).long() - 1) % out.shape[1])
        probs, top_p = ordered.masked_fill(ordered < kth, -torch.inf).softmax(1), column("top_p", 1)
        in_nucleus = (probs.cumsum(1) - probs < top_p) | (top_p == 1)
        last = ordered.gather(1, (in_nucleus.sum(1, keepdim=True) - 1).clamp_(min=0))
        cutoff = cutoff.maximum(kth).maximum(last)
    return out.masked_fill_(out < cutoff, -torch.inf)
