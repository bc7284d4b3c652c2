"""The first sampling kernel: penalties, biases and grammar masks, and the maximum of each block of logits.

It spreads a row over many programs. The block maxima let the second kernel, which has one program for a row,
skip all but a few blocks under top-k or greedy sampling.
"""

import triton
import triton.language as tl

from lorakeet.kernels import sampling
from lorakeet.kernels.sampling import SAMPLING_ROW

VOCAB_BLOCK = tl.constexpr(128)
IN_OUTPUT = tl.constexpr(sampling.IN_OUTPUT)
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
INFINITY = tl.constexpr(float("inf"))


def _word(field: str) -> tl.constexpr:
    assert SAMPLING_ROW.fields
    return tl.constexpr(SAMPLING_ROW.fields[field][1] // 4)


# The 32-bit words of a `SamplingRow`.
ROW_WORDS = tl.constexpr(SAMPLING_ROW.itemsize // 4)
SEED, TEMPERATURE, TOP_P, MIN_P, TOP_K = map(_word, ["seed", "temperature", "top_p", "min_p", "top_k"])
REPETITION, PRESENCE, FREQUENCY = map(_word, ["repetition_penalty", "presence_penalty", "frequency_penalty"])
COUNTS_ROW, BITMASK_ROW, BIAS_START, BIAS_END = map(
    _word, ["counts_row", "bitmask_row", "bias_start", "bias_end"]
)


@triton.jit
def load_float(ptr: tl.tensor) -> tl.tensor:
    return tl.load(ptr).to(tl.float32, bitcast=True)


@triton.jit
def is_plain_greedy(row_ptr: tl.tensor) -> tl.tensor:
    """Such a row's logits are not changed, so no processed copy of them is written."""
    return (
        (load_float(row_ptr + TEMPERATURE) == 0)
        & (tl.load(row_ptr + COUNTS_ROW) < 0)
        & (tl.load(row_ptr + BITMASK_ROW) < 0)
        & (tl.load(row_ptr + BIAS_START) == tl.load(row_ptr + BIAS_END))
    )


@triton.jit
def add_biases(
    processed_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    values_ptr: tl.tensor,
    bias_range: tl.tuple,
    token_range: tl.tuple,
) -> None:
    """Adds those of a row's biases whose tokens are in `token_range`."""
    for first in range(bias_range[0], bias_range[1], 256):
        index = first + tl.arange(0, 256)
        token = tl.load(token_ids_ptr + index, index < bias_range[1], other=-1)
        mask = (token >= token_range[0]) & (token < token_range[1])
        biased = tl.load(processed_ptr + token, mask, other=0.0) + tl.load(
            values_ptr + index, mask, other=0.0
        )
        tl.store(processed_ptr + token, tl.minimum(biased, FLOAT_MAX), mask)


@triton.jit(do_not_specialize=["bitmask_words"])
def sampling_process_logits(
    logits_ptr: tl.tensor,
    processed_ptr: tl.tensor,
    block_max_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    bias_token_ids_ptr: tl.tensor,
    bias_values_ptr: tl.tensor,
    bitmasks_ptr: tl.tensor,
    vocab_size: tl.tensor,
    counts_stride: tl.tensor,
    bitmask_words: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """One program takes BLOCKS blocks of one row. A block that holds NaN or +inf gets the maximum +inf."""
    num_blocks = tl.cdiv(vocab_size, VOCAB_BLOCK)
    programs_per_row = tl.cdiv(num_blocks, BLOCKS)
    row, first_block = (
        (tl.program_id(0) // programs_per_row).to(tl.int64),
        tl.program_id(0) % programs_per_row * BLOCKS,
    )
    block = first_block + tl.arange(0, BLOCKS)
    token = block[:, None] * VOCAB_BLOCK + tl.arange(0, VOCAB_BLOCK)[None, :]
    mask, row_ptr = token < vocab_size, rows_ptr + row * ROW_WORDS
    processed_ptr += row * vocab_size
    x = tl.load(logits_ptr + row * vocab_size + token, mask, other=-INFINITY).to(
        tl.float32
    )  # [BLOCKS, VOCAB_BLOCK]
    valid = x < INFINITY

    counts_row = tl.load(row_ptr + COUNTS_ROW)
    if counts_row >= 0:
        counts = tl.load(counts_ptr + counts_row.to(tl.int64) * counts_stride + token, mask, other=0)
        repetition, generated = load_float(row_ptr + REPETITION), (counts // IN_OUTPUT).to(tl.float32)
        penalized = tl.clamp(tl.where(x > 0, x / repetition, x * repetition), -FLOAT_MAX, FLOAT_MAX)
        penalized -= tl.where(generated > 0, load_float(row_ptr + PRESENCE), 0.0)
        x = tl.where(counts > 0, penalized - generated * load_float(row_ptr + FREQUENCY), x)

    bias_range = (tl.load(row_ptr + BIAS_START), tl.load(row_ptr + BIAS_END))
    if bias_range[0] < bias_range[1]:
        tl.store(processed_ptr + token, x, mask)
        tl.debug_barrier()
        token_range = (first_block * VOCAB_BLOCK, (first_block + BLOCKS) * VOCAB_BLOCK)
        add_biases(processed_ptr, bias_token_ids_ptr, bias_values_ptr, bias_range, token_range)
        tl.debug_barrier()
        x = tl.load(processed_ptr + token, mask, other=-INFINITY)

    bitmask_row = tl.load(row_ptr + BITMASK_ROW)
    if bitmask_row >= 0:
        words = tl.load(bitmasks_ptr + bitmask_row * bitmask_words + token // 32, mask, other=0)
        # An allowed token must outrank every forbidden one, even if min_tokens has banned it.
        x = tl.where((words >> (token % 32)) & 1 == 1, tl.maximum(x, -FLOAT_MAX), -INFINITY)

    if not is_plain_greedy(row_ptr):
        tl.store(processed_ptr + token, x, mask)
    tl.store(
        block_max_ptr + row * num_blocks + block, tl.max(tl.where(valid, x, INFINITY), 1), block < num_blocks
    )
