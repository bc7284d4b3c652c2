"""The delta rule by chunks.

Within a chunk, let g be the running sum of the log decays, and D[i, j] = exp(g[i] - g[j]) for j <= i. With S
the state before the chunk, row i adds outer(k[i], u[i]) to the state, where

    u[i] = beta[i] * (v[i] - exp(g[i]) * k[i] @ S - sum over j < i of D[i, j] * (k[i] . k[j]) * u[j])

That is a triangular system, whose matrix does not depend on S. `delta_solve` inverts it for all chunks at
once. What is left for `delta_scan`, which must take a sequence's chunks in turn, is five matmuls:

    u = mixing @ (v - exp(g) * k @ S)       mixing = inverse(I + strictly_lower(beta * D * k @ k.T)) * beta
    out = exp(g) * q @ S + scores @ u       scores = D * q @ k.T
    S = exp(g[-1]) * S + k.T @ (D[-1] * u)
"""

import triton
import triton.language as tl

from lorakeet.kernels.triton.delta.heads import log_decay
from lorakeet.kernels.triton.delta.plan import (
    CHUNK_COLUMNS,
    END_RUN,
    FIRST_CHUNK,
    FIRST_ROW,
    FIRST_RUN,
    NUM_ROWS,
    POSITION,
    PREFILL_COLUMNS,
    RUN_COLUMNS,
    SOURCE,
    TARGET,
)


@triton.jit
def invert_unit_lower(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """inverse(I + lower), where `lower` is zero on and above its diagonal. Matmuls take operands of `dtype`.

    The inverses of the diagonal blocks double in size each round: that of [[A, 0], [C, B]] is theirs, with
    -inverse(B) @ C @ inverse(A) in C's place. A power series takes as many matmuls, but its terms grow huge
    before they cancel when tokens repeat.
    """
    SIZE: tl.constexpr = lower.shape[0]
    # For i > j, this is in [n, 2n) where (i, j) lies in C for blocks of n.
    apart = tl.arange(0, SIZE)[:, None] ^ tl.arange(0, SIZE)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, SIZE.value.bit_length() - 1):
        blocks, corners = inverse.to(dtype), tl.where(apart >> level == 1, -lower, 0.0).to(dtype)
        left = tl.dot(blocks, corners, input_precision="ieee")
        inverse = tl.dot(left.to(dtype), blocks, inverse, input_precision="ieee")
    return inverse


@triton.jit
def delta_solve(
    chunks_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    decay_rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program takes one value head of one chunk.

    `matrices` is [rows, value heads, 2, CHUNK]: mixing, and scores. `decays` is g, as [chunks, value heads,
    CHUNK]. Rows past a chunk's end neither decay the state nor add to it.
    """
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    item, head = tl.program_id(0), tl.program_id(0) % NUM_V_HEADS
    chunk_ptr, index = chunks_ptr + item // NUM_V_HEADS * CHUNK_COLUMNS, tl.arange(0, CHUNK)
    row, row_mask = tl.load(chunk_ptr + FIRST_ROW).to(tl.int64) + index, index < tl.load(chunk_ptr + NUM_ROWS)
    a_ptrs = projected_ptr + (row + 1) * ROW_SIZE - NUM_V_HEADS + head
    a, b = tl.load(a_ptrs, row_mask, other=0.0), tl.load(a_ptrs - NUM_V_HEADS, row_mask, other=0.0)
    column = tl.arange(0, BLOCK_K)[None, :]
    q_ptrs = qkv_ptr + row[:, None] * CHANNELS + head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM + column
    q = tl.load(q_ptrs, row_mask[:, None] & (column < K_DIM), other=0.0)  # [CHUNK, BLOCK_K]
    k = tl.load(q_ptrs + NUM_K_HEADS * K_DIM, row_mask[:, None] & (column < K_DIM), other=0.0)
    steps = log_decay(a.to(tl.float32), tl.load(decay_rate_ptr + head), tl.load(dt_bias_ptr + head))
    g, beta = (
        tl.cumsum(tl.where(row_mask, steps, 0.0), 0),
        tl.where(row_mask, tl.sigmoid(b.to(tl.float32)), 0.0),
    )
    tl.store(decays_ptr + item.to(tl.int64) * CHUNK + index, g)
    decay = tl.exp(tl.where(index[:, None] >= index[None, :], g[:, None] - g[None, :], -float("inf")))
    mixing_ptrs = matrices_ptr + (row[:, None] * NUM_V_HEADS + head) * (2 * CHUNK) + index[None, :]
    tl.store(mixing_ptrs + CHUNK, tl.dot(q, tl.trans(k), input_precision="ieee") * decay, row_mask[:, None])
    lower = tl.dot(k, tl.trans(k), input_precision="ieee") * decay * beta[:, None]
    lower = tl.where(index[:, None] > index[None, :], lower, 0.0)
    # No element of either matrix exceeds 1, so float16 has the range, and three more bits than bfloat16.
    inverse = invert_unit_lower(lower, tl.float32 if dtype == tl.float32 else tl.float16)
    tl.store(mixing_ptrs, inverse * beta[None, :], row_mask[:, None])


@triton.jit
def store_rings(
    prefill_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
) -> None:
    """Stores some channels of the convolution's last inputs, for each of a prefill's runs."""
    first_row, position = tl.load(prefill_ptr + FIRST_ROW), tl.load(prefill_ptr + POSITION)
    source, mask = tl.load(prefill_ptr + SOURCE).to(tl.int64), channel < CHANNELS
    for ring_row in range(CONV_WIDTH):
        ring_ptrs = rings_ptr + ring_row * CHANNELS + channel
        before = tl.load(ring_ptrs + source * (CONV_WIDTH * CHANNELS), mask & (source >= 0), other=0.0)
        tl.debug_barrier()
        for run in range(tl.load(prefill_ptr + FIRST_RUN), tl.load(prefill_ptr + END_RUN)):
            run_ptr = runs_ptr + run * RUN_COLUMNS
            last_row = tl.load(run_ptr + FIRST_ROW) + tl.load(run_ptr + NUM_ROWS) - 1
            row = last_row - (position + last_row - first_row + CONV_WIDTH - ring_row) % CONV_WIDTH
            x = tl.load(
                projected_ptr + row.to(tl.int64) * ROW_SIZE + channel, mask & (row >= first_row), before
            )
            target = tl.load(run_ptr + TARGET).to(tl.int64)
            tl.store(ring_ptrs + target * (CONV_WIDTH * CHANNELS), x, mask & (target >= 0))


@triton.jit
def delta_scan(
    prefills_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    qkv_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    decays_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """One program carries BLOCK_V columns of one value head's state through one prefill's chunks. It also
    stores its share of that prefill's rings.

    Everything is transposed. Each matmul's left operand is then an earlier one's result, which stays in
    registers, and its right operand does not depend on the state, so it is loaded ahead.
    """
    dtype: tl.constexpr = qkv_ptr.dtype.element_ty
    BLOCKS: tl.constexpr = (V_DIM + BLOCK_V - 1) // BLOCK_V
    SLOT_SIZE: tl.constexpr = NUM_V_HEADS * K_DIM * V_DIM
    prefill_ptr = prefills_ptr + tl.program_id(0) // (NUM_V_HEADS * BLOCKS) * PREFILL_COLUMNS
    part = tl.program_id(0) % (NUM_V_HEADS * BLOCKS)
    channel = part * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    store_rings(prefill_ptr, runs_ptr, projected_ptr, rings_ptr, channel, CHANNELS, ROW_SIZE, CONV_WIDTH)

    head, index, k_column = part // BLOCKS, tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    v_column = part % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    q_offsets = index[:, None] * CHANNELS + head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM + k_column
    v_offsets = index[None, :] * CHANNELS + 2 * NUM_K_HEADS * K_DIM + head * V_DIM + v_column
    mixing_offsets = (index[:, None] * NUM_V_HEADS + head) * (2 * CHUNK) + index[None, :]
    out_offsets = (index[None, :] * NUM_V_HEADS + head) * V_DIM + v_column
    state_offsets = (head * K_DIM + k_column) * V_DIM + v_column
    state_mask, source = (v_column < V_DIM) & (k_column < K_DIM), tl.load(prefill_ptr + SOURCE).to(tl.int64)
    state = tl.load(  # [BLOCK_V, BLOCK_K]
        states_ptr + source * SLOT_SIZE + state_offsets, state_mask & (source >= 0), other=0.0
    )
    for run in range(tl.load(prefill_ptr + FIRST_RUN), tl.load(prefill_ptr + END_RUN)):
        run_ptr = runs_ptr + run * RUN_COLUMNS
        first_row, num_rows = tl.load(run_ptr + FIRST_ROW).to(tl.int64), tl.load(run_ptr + NUM_ROWS)
        g_ptr = decays_ptr + (tl.load(run_ptr + FIRST_CHUNK).to(tl.int64) * NUM_V_HEADS + head) * CHUNK
        for chunk in tl.range(tl.cdiv(num_rows, CHUNK), num_stages=NUM_STAGES):
            row, row_mask = first_row + chunk * CHUNK, index < num_rows - chunk * CHUNK
            k_mask, v_mask = row_mask[:, None] & (k_column < K_DIM), row_mask[None, :] & (v_column < V_DIM)
            chunk_ptr, mixing_ptr = qkv_ptr + row * CHANNELS, matrices_ptr + row * (NUM_V_HEADS * 2 * CHUNK)
            q = tl.load(chunk_ptr + q_offsets, k_mask, other=0.0)  # [CHUNK, BLOCK_K]
            k = tl.load(chunk_ptr + NUM_K_HEADS * K_DIM + q_offsets, k_mask, other=0.0)
            v = tl.load(chunk_ptr + v_offsets, v_mask, other=0.0)  # [BLOCK_V, CHUNK]
            mixing = tl.load(mixing_ptr + mixing_offsets, row_mask[:, None], other=0.0)  # [CHUNK, CHUNK]
            scores = tl.load(mixing_ptr + CHUNK + mixing_offsets, row_mask[:, None], other=0.0)
            g = tl.load(g_ptr + chunk * (NUM_V_HEADS * CHUNK) + index)
            last_g, decay, before = tl.min(g), tl.exp(g)[None, :], state.to(dtype)
            errors = v - tl.dot(before, tl.trans(k), input_precision="ieee") * decay
            out = tl.dot(before, tl.trans(q), input_precision="ieee") * decay
            u = tl.dot(errors.to(dtype), tl.trans(mixing), input_precision="ieee")
            out = tl.dot(u.to(dtype), tl.trans(scores), out, input_precision="ieee")
            tl.store(out_ptr + row * (NUM_V_HEADS * V_DIM) + out_offsets, out * K_DIM**-0.5, v_mask)
            u *= tl.exp(last_g - g)[None, :]
            state = tl.dot(u.to(dtype), k, state * tl.exp(last_g), input_precision="ieee")
        target = tl.load(run_ptr + TARGET).to(tl.int64)
        tl.store(states_ptr + target * SLOT_SIZE + state_offsets, state, state_mask & (target >= 0))
