"""One token for each sequence: the convolution, the delta rule and the gated norm, in one kernel."""

import triton
import triton.language as tl

from lorakeet.kernels.triton.adapter_table import ENTRY_GAIN, load_adapter_vector
from lorakeet.kernels.triton.delta.heads import gated_norm, l2_normalize, log_decay
from lorakeet.kernels.triton.elementwise import apply_activation
from lorakeet.kernels.triton.partials import load_partials
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait

# The columns of the table of decodes, which has one entry for each row. A graph's padding has no slots.
SOURCE, TARGET, POSITION, REPEAT, DECODE_COLUMNS = map(tl.constexpr, range(5))


@triton.jit
def convolve_past(
    ring_ptrs: tl.tensor,
    weight_ptrs: tl.tensor,
    mask: tl.tensor,
    has_past: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
) -> tl.tuple:
    """The convolution's sum over the earlier tokens, and the weight of the token's own input."""
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(CONV_WIDTH - 1):
        earlier = tl.load(ring_ptrs + (position + 1 + tap) % CONV_WIDTH * CHANNELS, mask & has_past, 0.0)
        total += earlier.to(tl.float32) * tl.load(weight_ptrs + tap * CHANNELS, mask, other=0.0)
    return total, tl.load(weight_ptrs + (CONV_WIDTH - 1) * CHANNELS, mask, other=0.0)


@triton.jit
def store_input(
    x: tl.tensor,
    ring_ptrs: tl.tensor,
    mask: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    position: tl.tensor,
    CHANNELS: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
) -> None:
    """Stores the token's input in the target's ring. If that is not the source's, it gets the rest too."""
    SLOT_SIZE: tl.constexpr = CONV_WIDTH * CHANNELS
    tl.store(ring_ptrs + target * SLOT_SIZE + position % CONV_WIDTH * CHANNELS, x, mask)
    if source != target:
        for tap in tl.static_range(CONV_WIDTH - 1):
            ptrs = ring_ptrs + (position + 1 + tap) % CONV_WIDTH * CHANNELS
            earlier = tl.load(ptrs + source * SLOT_SIZE, mask & (source >= 0), other=0.0)
            tl.store(ptrs + target * SLOT_SIZE, earlier, mask)


@triton.jit(do_not_specialize=["num_rows", "module"])
def delta_decode(
    decodes_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    conv_weight_ptr: tl.tensor,
    decay_rate_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    module: tl.tensor,
    eps: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    num_rows: tl.tensor,
    NUM_K_HEADS: tl.constexpr,
    NUM_V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one value head of one row, and holds its whole state in registers.

    No earlier kernel of the step touches this layer's states, so they are loaded while the projection runs.
    """
    pdl_launch_dependents(PDL)
    GROUP_SIZE: tl.constexpr = NUM_V_HEADS // NUM_K_HEADS
    row, head = (tl.program_id(0) // NUM_V_HEADS).to(tl.int64), tl.program_id(0) % NUM_V_HEADS
    decode_ptr = decodes_ptr + row * DECODE_COLUMNS
    source, target = tl.load(decode_ptr + SOURCE).to(tl.int64), tl.load(decode_ptr + TARGET).to(tl.int64)
    position, is_repeat = tl.load(decode_ptr + POSITION), tl.load(decode_ptr + REPEAT) > 0
    k_column, v_column = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    k_mask, v_mask = k_column < K_DIM, v_column < V_DIM
    state_ptrs = states_ptr + (head * K_DIM + k_column[:, None]) * V_DIM + v_column[None, :]
    state_mask, SLOT_SIZE = k_mask[:, None] & v_mask[None, :], NUM_V_HEADS * K_DIM * V_DIM
    state = tl.load(  # [BLOCK_K, BLOCK_V]
        state_ptrs + source * SLOT_SIZE, state_mask & (source >= 0), other=0.0, eviction_policy="evict_first"
    )
    # The query and the key are the two rows of one tile.
    qk_channel = (tl.arange(0, 2)[:, None] * NUM_K_HEADS + head // GROUP_SIZE) * K_DIM + k_column[None, :]
    qk_mask = tl.broadcast_to(k_mask[None, :], (2, BLOCK_K))
    v_channel = 2 * NUM_K_HEADS * K_DIM + head * V_DIM + v_column
    ring_ptr = rings_ptr + source * (CONV_WIDTH * CHANNELS)
    qk_past, qk_weight = convolve_past(
        ring_ptr + qk_channel, conv_weight_ptr + qk_channel, qk_mask, source >= 0, position,
        CHANNELS, CONV_WIDTH,
    )  # fmt: skip
    v_past, v_weight = convolve_past(
        ring_ptr + v_channel, conv_weight_ptr + v_channel, v_mask, source >= 0, position, CHANNELS, CONV_WIDTH
    )
    decay_rate, dt_bias = tl.load(decay_rate_ptr + head), tl.load(dt_bias_ptr + head)
    weight = tl.load(norm_weight_ptr + v_column, v_mask, other=0.0)
    weight = load_adapter_vector(weight, adapters_ptr, pool_ptr, row, module, v_column, v_mask, ENTRY_GAIN)

    pdl_wait(PDL)
    row_ptr, stride = projected_ptr + row * ROW_SIZE, num_rows * ROW_SIZE
    # These are rounded as the ring holds them, so that later tokens see the same inputs as this one.
    qk_input = load_partials(row_ptr, qk_channel, qk_mask, stride, NUM_PARTIALS).to(out_ptr.dtype.element_ty)
    v_input = load_partials(row_ptr, v_channel, v_mask, stride, NUM_PARTIALS).to(out_ptr.dtype.element_ty)
    z = load_partials(row_ptr, NUM_V_HEADS * V_DIM + v_channel, v_mask, stride, NUM_PARTIALS)
    b = load_partials(row_ptr, ROW_SIZE - 2 * NUM_V_HEADS + head, True, stride, NUM_PARTIALS)
    a = load_partials(row_ptr, ROW_SIZE - NUM_V_HEADS + head, True, stride, NUM_PARTIALS)
    q, k = tl.split(tl.trans(l2_normalize(apply_activation(qk_past + qk_input * qk_weight, "silu"))))
    v = apply_activation(v_past + v_input * v_weight, "silu")
    decay = tl.where(is_repeat, 1.0, tl.exp(log_decay(a, decay_rate, dt_bias)))
    beta = tl.where(is_repeat, 0.0, tl.sigmoid(b))
    state *= decay
    delta = beta * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * delta[None, :]
    out = tl.sum(state * q[:, None], 0) * K_DIM**-0.5
    tl.store(
        out_ptr + (row * NUM_V_HEADS + head) * V_DIM + v_column,
        gated_norm(out, z, weight, eps, V_DIM),
        v_mask,
    )
    if target >= 0:
        tl.store(state_ptrs + target * SLOT_SIZE, state, state_mask, eviction_policy="evict_first")
        store_input(v_input, rings_ptr + v_channel, v_mask, source, target, position, CHANNELS, CONV_WIDTH)
        if head % GROUP_SIZE == 0:
            store_input(
                qk_input, rings_ptr + qk_channel, qk_mask, source, target, position, CHANNELS, CONV_WIDTH
            )
