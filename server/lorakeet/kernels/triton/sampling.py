"""Choosing tokens, with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import SamplingMetadata
from lorakeet.kernels.triton.gpu import Gpu


@triton.jit
def load_block(logits: tl.tensor, token: tl.tensor, vocabulary: tl.tensor) -> tl.tensor:
    return tl.load(logits + token, token < vocabulary, other=-float("inf")).to(tl.float32)


@triton.jit
def sample_tokens(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one row. `tokens` comes in holding each row's largest logit's index.

    The largest of logit plus Gumbel noise is a draw from the softmax. If the tokens above the winner already
    weigh top_p, it is outside the nucleus, as is everything below it, and the rest draw again. Each round
    leaves half of the weight on average, so few are needed, and the result is exact.
    """
    row = tl.program_id(0)
    temperature = tl.load(temperatures + row)
    if temperature == 0:
        return
    logits += row.to(tl.int64) * vocabulary
    top_p, seed, winner = tl.load(top_ps + row), tl.load(seeds + row), tl.load(tokens + row).to(tl.int32)
    least = tl.log(tl.load(min_ps + row))
    row_max = tl.load(logits + winner).to(tl.float32)
    lanes = tl.arange(0, BLOCK)
    floor = -float("inf")
    turn = 0
    while floor < row_max:
        best = tl.full((BLOCK,), -float("inf"), tl.float32)
        holder = tl.full((BLOCK,), winner, tl.int32)
        for start in range(0, vocabulary, BLOCK):
            values = load_block(logits, start + lanes, vocabulary)
            scaled = (values - row_max) / temperature
            uniform = tl.minimum(tl.rand(seed + turn, start + lanes), 1 - 2.0**-24)
            noisy = scaled - tl.log(tl.maximum(-tl.log(uniform), 2.0**-25))
            better = (values > floor) & (scaled >= least) & (noisy > best)
            best = tl.where(better, noisy, best)
            holder = tl.where(better, start + lanes, holder)
        winner = tl.min(tl.where(best == tl.max(best), holder, vocabulary - 1))
        level = tl.load(logits + winner).to(tl.float32)
        outside = False
        if top_p < 1:
            above, whole = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
            for start in range(0, vocabulary, BLOCK):
                values = load_block(logits, start + lanes, vocabulary)
                weights = tl.exp((values - row_max) / temperature)
                above += tl.where(values > level, weights, 0.0)
                whole += weights
            outside = tl.sum(above) >= top_p * tl.sum(whole)
        floor = tl.where(outside & (level > floor), level, row_max)
        turn += 1
    tl.store(tokens + row, winner)


def sample(gpu: Gpu, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    tokens = torch.argmax(logits, -1)
    gpu.launch(
        sample_tokens,
        len(logits),
        *(
            logits,
            metadata.temperature,
            metadata.top_p,
            metadata.min_p,
            metadata.seed,
            tokens,
            logits.shape[1],
        ),
        BLOCK=4096,
        num_warps=16,
    )
    return tokens
