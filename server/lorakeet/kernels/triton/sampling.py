"""The second sampling kernel: greedy, or top-k, top-p and min-p sampling, all exact and with no sort."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import sampling
from lorakeet.kernels.sampling import SamplingMetadata
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.logits import (
    COUNTS_ROW,
    FLOAT_MAX,
    IN_OUTPUT,
    INFINITY,
    MIN_P,
    ROW_WORDS,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    VOCAB_BLOCK,
    is_plain_greedy,
    load_float,
    sampling_process_logits,
)
from lorakeet.kernels.triton.transfer import Uploader

INVALID_TOKEN = tl.constexpr(sampling.INVALID_TOKEN)
TILE_BLOCKS = tl.constexpr(32)
"""Both kernels take this many blocks at a time."""


@triton.jit
def top_k_lower_bound(block_max: tl.tensor, row_max: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A value that at least top_k of the block maxima reach, and so at least top_k tokens; or -FLOAT_MAX."""
    low = -FLOAT_MAX
    count = tl.sum((block_max >= low).to(tl.int32))
    if (top_k > 0) & (count > top_k):
        low, high, steps = tl.min(tl.where(block_max >= low, block_max, row_max)), row_max, 0
        # A loose bound costs only time, so the bisection stops once the blocks fill as few tiles as they can.
        while (count > tl.cdiv(top_k, TILE_BLOCKS) * TILE_BLOCKS) & (steps < 12):
            middle = low / 2 + high / 2
            above = tl.sum((block_max >= middle).to(tl.int32))
            low, high = tl.where(above >= top_k, middle, low), tl.where(above >= top_k, high, middle)
            count, steps = tl.where(above >= top_k, above, count), steps + 1
    return low


@triton.jit
def load_candidates(candidates: tl.tuple, first: tl.tensor) -> tl.tuple:
    """The token ids and the logits of TILE_BLOCKS of the listed blocks, each [TILE_BLOCKS, VOCAB_BLOCK]."""
    processed_ptr, blocks_ptr, num_blocks, vocab_size = candidates
    index = first + tl.arange(0, TILE_BLOCKS)[:, None]
    token = (
        tl.load(blocks_ptr + index, index < num_blocks, other=0) * VOCAB_BLOCK
        + tl.arange(0, VOCAB_BLOCK)[None, :]
    )
    return token, tl.load(processed_ptr + token, (index < num_blocks) & (token < vocab_size), other=-INFINITY)


@triton.jit
def kth_largest(candidates: tl.tuple, k: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """By bisection between two bounds. Each round moves a bound to a value that occurs, so it soon ends."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where(middle > low, middle, high)
        counts = tl.zeros((TILE_BLOCKS, VOCAB_BLOCK), tl.int32)
        least_above = tl.full((TILE_BLOCKS, VOCAB_BLOCK), INFINITY, tl.float32)
        most_below = tl.full((TILE_BLOCKS, VOCAB_BLOCK), -INFINITY, tl.float32)
        for first in range(0, candidates[2], TILE_BLOCKS):
            x = load_candidates(candidates, first)[1]
            counts += (x >= middle).to(tl.int32)
            least_above = tl.minimum(least_above, tl.where(x >= middle, x, INFINITY))
            most_below = tl.maximum(most_below, tl.where(x >= middle, -INFINITY, x))
        count = tl.sum(counts)
        if count >= k:
            low = tl.min(least_above)
            high = tl.where(count == k, low, high)
        else:
            high = tl.max(most_below)
    return low


@triton.jit
def sample_nucleus(
    candidates: tl.tuple, row_ptr: tl.tensor, row_max: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Samples among the logits of at least `threshold`, with the row's temperature, top-p and min-p.

    The largest of logit plus Gumbel noise is a sample from the softmax. If the tokens above it already weigh
    top_p, it is outside the nucleus, as is everything below it, and those above are sampled again. A round
    halves the weight on average, so few are needed. A token's noise depends on the seed and its id alone.
    """
    temperature, top_p = load_float(row_ptr + TEMPERATURE), load_float(row_ptr + TOP_P)
    log_min_p = tl.log(load_float(row_ptr + MIN_P))
    seed = tl.load((row_ptr + SEED).to(tl.pointer_type(tl.int64)))
    processed_ptr, _, num_blocks, vocab_size = candidates
    sampled, rejected = 0, -INFINITY
    while rejected < row_max:
        best = tl.full((TILE_BLOCKS, VOCAB_BLOCK), -INFINITY, tl.float32)
        best_token = tl.zeros((TILE_BLOCKS, VOCAB_BLOCK), tl.int32)
        for first in range(0, num_blocks, TILE_BLOCKS):
            token, x = load_candidates(candidates, first)
            scaled = (x - row_max) / temperature
            uniform = tl.minimum(tl.rand(seed, token), 1 - 2.0**-24)
            noisy = scaled - tl.log(tl.maximum(-tl.log(uniform), 2.0**-25))
            better = (x > rejected) & (x >= threshold) & (scaled >= log_min_p) & (noisy > best)
            best, best_token = tl.where(better, noisy, best), tl.where(better, token, best_token)
        sampled = tl.min(tl.where(best == tl.max(best), best_token, vocab_size - 1))
        sampled_logit, outside = tl.load(processed_ptr + sampled), False
        if top_p < 1:
            above = tl.zeros((TILE_BLOCKS, VOCAB_BLOCK), tl.float32)
            total = tl.zeros((TILE_BLOCKS, VOCAB_BLOCK), tl.float32)
            for first in range(0, num_blocks, TILE_BLOCKS):
                x = load_candidates(candidates, first)[1]
                weights = tl.where(x >= threshold, tl.exp((x - row_max) / temperature), 0.0)
                above += tl.where(x > sampled_logit, weights, 0.0)
                total += weights
            outside = tl.sum(above) >= top_p * tl.sum(total)
        rejected = tl.where(outside & (sampled_logit > rejected), sampled_logit, row_max)
        seed += 1
    return sampled


@triton.jit
def sampling_select_tokens(
    logits_ptr: tl.tensor,
    processed_ptr: tl.tensor,
    block_max_ptr: tl.tensor,
    listed_blocks_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    vocab_size: tl.tensor,
    counts_stride: tl.tensor,
    MAX_BLOCKS: tl.constexpr,
) -> None:
    """One program samples one row's token, and adds it to the row's token counts."""
    row, num_blocks, block = (
        tl.program_id(0).to(tl.int64),
        tl.cdiv(vocab_size, VOCAB_BLOCK),
        tl.arange(0, MAX_BLOCKS),
    )
    row_ptr = rows_ptr + row * ROW_WORDS
    processed_ptr += row * vocab_size
    block_max = tl.load(block_max_ptr + row * num_blocks + block, block < num_blocks, other=-INFINITY)
    row_max = tl.max(block_max)
    if row_max == INFINITY:
        tl.store(tokens_ptr + row, INVALID_TOKEN)
        return
    if load_float(row_ptr + TEMPERATURE) == 0:
        token = tl.min(tl.where(block_max == row_max, block, num_blocks)) * VOCAB_BLOCK + tl.arange(
            0, VOCAB_BLOCK
        )
        if is_plain_greedy(row_ptr):
            x = tl.load(logits_ptr + row * vocab_size + token, token < vocab_size, other=-INFINITY).to(
                tl.float32
            )
        else:
            x = tl.load(processed_ptr + token, token < vocab_size, other=-INFINITY)
        sampled = tl.min(tl.where(x == row_max, token, vocab_size - 1))
    else:
        top_k = tl.load(row_ptr + TOP_K)
        threshold = top_k_lower_bound(block_max, row_max, top_k)
        is_listed = (block_max >= threshold).to(tl.int32)
        listed_blocks_ptr += row * num_blocks
        tl.store(listed_blocks_ptr + tl.cumsum(is_listed, 0) - 1, block, is_listed > 0)
        tl.debug_barrier()
        candidates = (processed_ptr, listed_blocks_ptr, tl.sum(is_listed), vocab_size)
        if top_k > 0:
            threshold = kth_largest(candidates, top_k, threshold, row_max)
        sampled = sample_nucleus(candidates, row_ptr, row_max, threshold)
    tl.store(tokens_ptr + row, sampled)
    counts_row = tl.load(row_ptr + COUNTS_ROW)
    if counts_row >= 0:
        tl.atomic_add(
            counts_ptr + counts_row.to(tl.int64) * counts_stride + sampled, IN_OUTPUT, sem="relaxed"
        )


def sample(
    gpu: Gpu, uploader: Uploader, logits: Tensor, metadata: SamplingMetadata, counts: Tensor, out: Tensor
) -> None:
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, VOCAB_BLOCK.value)
    tables = uploader.upload_tables(
        {
            "rows": metadata.rows.view(np.int32),
            "bias_token_ids": metadata.bias_token_ids,
            "bias_values": metadata.bias_values.view(np.int32),
            "bitmasks": metadata.bitmasks,
        }
    )
    block_max = logits.new_empty(num_rows, num_blocks, dtype=torch.float32)
    arguments: dict[str, Any] = {
        "logits_ptr": logits,
        "processed_ptr": torch.empty_like(logits, dtype=torch.float32),
        "block_max_ptr": block_max,
        "rows_ptr": tables["rows"],
        "counts_ptr": counts,
        "vocab_size": vocab_size,
        "counts_stride": counts.stride(0),
    }
    gpu.launch(
        sampling_process_logits,
        num_rows * triton.cdiv(num_blocks, TILE_BLOCKS.value),
        **arguments,
        bias_token_ids_ptr=tables["bias_token_ids"],
        bias_values_ptr=tables["bias_values"].view(torch.float32),
        bitmasks_ptr=tables["bitmasks"],
        bitmask_words=metadata.bitmasks.shape[1],
        BLOCKS=TILE_BLOCKS.value,
        num_warps=8,
    )
    gpu.launch(
        sampling_select_tokens,
        num_rows,
        **arguments,
        listed_blocks_ptr=torch.empty_like(block_max, dtype=torch.int32),
        tokens_ptr=out,
        # One size for all usual vocabularies, so that an adapter's added tokens compile nothing.
        MAX_BLOCKS=triton.next_power_of_2(max(num_blocks, 4096)),
        num_warps=16,
    )
