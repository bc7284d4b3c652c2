"""QK-norm, RoPE and the write to the KV cache, in one kernel. A row whose slot is negative stores nothing."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import AttentionOptions, Norm, Partials
from lorakeet.kernels.kv_cache import AttentionHeads
from lorakeet.kernels.triton.adapter_table import ENTRY_GAIN, RowAdapters, load_adapter_vector
from lorakeet.kernels.triton.attention_tiles import BLOCK_SIZE
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.partials import load_partials
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.fp8 import as_bytes, to_stored


@triton.jit
def apply_qk_norm(
    x: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    inverse_rms: tl.tensor,
    roles: tl.tuple,
    norms: tl.tuple,
    head_starts: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    NORM_VALUES: tl.constexpr,
) -> tl.tensor:
    """Normalizes the query and key heads of x. Value heads have no weight, and are left unless NORM_VALUES.

    If the weights span all heads, `head_starts` is where each head's are.
    """
    is_query, is_value = roles
    q_weight_ptr, k_weight_ptr, q_module, k_module, row = norms
    q_mask, k_mask = mask, mask
    if head_starts is not None:
        column, q_mask, k_mask = head_starts + column, mask & is_query, mask & ~is_query & ~is_value
    q_weight, k_weight = tl.load(q_weight_ptr + column, q_mask), tl.load(k_weight_ptr + column, k_mask)
    q_weight = load_adapter_vector(
        q_weight, adapters_ptr, pool_ptr, row, q_module, column, q_mask, ENTRY_GAIN
    )
    k_weight = load_adapter_vector(
        k_weight, adapters_ptr, pool_ptr, row, k_module, column, k_mask, ENTRY_GAIN
    )
    values = x * inverse_rms if NORM_VALUES else x
    return tl.where(is_value, values, x * inverse_rms * tl.where(is_query, q_weight, k_weight))


@triton.jit
def store_heads(x: tl.tensor, column: tl.tensor, mask: tl.tensor, roles: tl.tuple, targets: tl.tuple) -> None:
    is_query, is_value = roles
    q_ptrs, k_ptrs, v_ptrs, is_cached = targets
    tl.store(q_ptrs + column, x, mask & is_query)
    x = to_stored(x, k_ptrs)
    tl.store(k_ptrs + column, x, mask & is_cached & ~is_query & ~is_value)
    tl.store(v_ptrs + column, x, mask & is_cached & is_value)


@triton.jit(do_not_specialize=["num_rows", "q_module", "k_module"])
def attention_rope_and_cache(
    qkv_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_cache_ptr: tl.tensor,
    v_cache_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    query_scales_ptr: tl.tensor,
    mean_squares_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    q_module: tl.tensor,
    k_module: tl.tensor,
    eps: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    INPUT_HEADS: tl.constexpr,
    VALUES_FROM_KEYS: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_PASS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes BLOCK_HEADS of one row's query, key and value heads.

    A head is loaded as the two halves that RoPE rotates, and the part that passes through, if there is one.
    Values go the same way, with a rotation by zero. A row of qkv has INPUT_HEADS, gates included, and
    gives ALL_HEADS: the queries, and the keys and values unless an earlier layer has stored them.
    """
    pdl_launch_dependents(PDL)
    BLOCKS: tl.constexpr = (ALL_HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    head = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column, pass_column = tl.arange(0, BLOCK_HALF)[None, :], ROTARY_DIM + tl.arange(0, BLOCK_PASS)[None, :]
    mask, pass_mask = column < ROTARY_DIM // 2, pass_column < HEAD_DIM
    slot = tl.load(slot_mapping_ptr + row).to(tl.int64)
    cos_ptrs = cos_sin_ptr + tl.load(positions_ptr + row).to(tl.int64) * ROTARY_DIM + column
    is_value = head >= NUM_HEADS + NUM_KV_HEADS
    roles = (head < NUM_HEADS, is_value)
    cos = tl.where(is_value, 1.0, tl.load(cos_ptrs, mask))  # [BLOCK_HEADS, BLOCK_HALF]
    sin = tl.where(is_value, 0.0, tl.load(cos_ptrs + ROTARY_DIM // 2, mask))
    if query_scales_ptr is not None:
        factor = tl.where(head < NUM_HEADS, tl.load(query_scales_ptr + tl.load(positions_ptr + row)), 1.0)
        cos, sin = cos * factor, sin * factor
    source = tl.where(is_value, head - NUM_KV_HEADS, head) if VALUES_FROM_KEYS else head
    if gates_ptr is not None:
        source += tl.minimum(source, NUM_HEADS)
    head_ptrs = qkv_ptr + (row * INPUT_HEADS + source) * HEAD_DIM
    stride, head_mask = num_rows * (INPUT_HEADS * HEAD_DIM), head < ALL_HEADS
    pdl_wait(PDL)
    first = load_partials(head_ptrs, column, mask & head_mask, stride, NUM_PARTIALS)
    second = load_partials(head_ptrs, ROTARY_DIM // 2 + column, mask & head_mask, stride, NUM_PARTIALS)
    if ROTARY_DIM < HEAD_DIM:
        passed = load_partials(head_ptrs, pass_column, pass_mask & head_mask, stride, NUM_PARTIALS)
    if gates_ptr is not None:
        gate_column = tl.arange(0, BLOCK_D)[None, :]
        gate_mask = (head < NUM_HEADS) & (gate_column < HEAD_DIM)
        gates = load_partials(head_ptrs, HEAD_DIM + gate_column, gate_mask, stride, NUM_PARTIALS)
        tl.store(gates_ptr + (row * NUM_HEADS + head) * HEAD_DIM + gate_column, tl.sigmoid(gates), gate_mask)
    if q_weight_ptr is not None:
        if mean_squares_ptr is None:
            squares = tl.sum(first * first + second * second, 1)
            if ROTARY_DIM < HEAD_DIM:
                squares += tl.sum(passed * passed, 1)
            inverse_rms = tl.rsqrt(squares / HEAD_DIM + eps)[:, None]
            head_starts: tl.constexpr = None
        else:
            tl.static_assert(not NORM_VALUES)
            is_key = (head >= NUM_HEADS).to(tl.int32)
            inverse_rms = tl.rsqrt(tl.load(mean_squares_ptr + 2 * row + is_key) + eps)
            head_starts = (head - is_key * NUM_HEADS) * HEAD_DIM
        norms = (q_weight_ptr, k_weight_ptr, q_module, k_module, row)
        first = apply_qk_norm(
            first, column, mask, inverse_rms, roles, norms, head_starts, adapters_ptr, pool_ptr, NORM_VALUES
        )
        second = apply_qk_norm(
            second, ROTARY_DIM // 2 + column, mask, inverse_rms, roles, norms, head_starts,
            adapters_ptr, pool_ptr, NORM_VALUES,
        )  # fmt: skip
        if ROTARY_DIM < HEAD_DIM:
            passed = apply_qk_norm(
                passed, pass_column, pass_mask, inverse_rms, roles, norms, head_starts,
                adapters_ptr, pool_ptr, NORM_VALUES,
            )  # fmt: skip
    kv_head = (head - NUM_HEADS) % NUM_KV_HEADS
    cache_offsets = (
        (slot // BLOCK_SIZE * NUM_KV_HEADS + kv_head) * BLOCK_SIZE + slot % BLOCK_SIZE
    ) * HEAD_DIM
    q_ptrs = q_ptr + (row * NUM_HEADS + head) * HEAD_DIM
    targets = (q_ptrs, k_cache_ptr + cache_offsets, v_cache_ptr + cache_offsets, head_mask & (slot >= 0))
    store_heads(first * cos - second * sin, column, mask, roles, targets)
    store_heads(second * cos + first * sin, ROTARY_DIM // 2 + column, mask, roles, targets)
    if ROTARY_DIM < HEAD_DIM:
        store_heads(
            passed if query_scales_ptr is None else passed * factor, pass_column, pass_mask, roles, targets
        )


def rope_and_cache(
    gpu: Gpu,
    adapters: RowAdapters,
    *,
    qkv: Partials,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
    heads: AttentionHeads,
    qk_norms: tuple[Norm, Norm] | None,
    options: AttentionOptions,
    mean_squares: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the queries, and the sigmoids of their gates if they have any, as [rows, heads, head_dim]."""
    (num_partials, num_rows, row_size), rotary_dim = qkv.shape, cos_sin.shape[1]
    q = qkv.new_empty(num_rows, heads.num_heads, heads.head_dim)
    gates = qkv.new_empty(q.shape) if options.gated else None
    all_heads = heads.num_heads + (0 if options.kv == "shared" else 2 * heads.num_kv_heads)
    # Heads that are wider, or have more done to them, need more registers.
    block_heads = 4 if heads.head_dim > 256 or options.gated or options.norm_values else 16
    gpu.launch(
        attention_rope_and_cache,
        num_rows * triton.cdiv(all_heads, block_heads),
        qkv_ptr=qkv,
        cos_sin_ptr=cos_sin,
        positions_ptr=positions,
        slot_mapping_ptr=slot_mapping,
        q_ptr=q,
        k_cache_ptr=as_bytes(cache[0]),
        v_cache_ptr=as_bytes(cache[1]),
        gates_ptr=gates,
        query_scales_ptr=options.query_scales,
        mean_squares_ptr=mean_squares,
        q_weight_ptr=qk_norms[0].weight if qk_norms else None,
        k_weight_ptr=qk_norms[1].weight if qk_norms else None,
        q_module=qk_norms[0].module if qk_norms else 0,
        k_module=qk_norms[1].module if qk_norms else 0,
        eps=qk_norms[0].eps if qk_norms else 0.0,
        adapters_ptr=adapters.addresses if qk_norms else None,
        pool_ptr=adapters.pool if qk_norms else None,
        num_rows=num_rows,
        NUM_HEADS=heads.num_heads,
        NUM_KV_HEADS=heads.num_kv_heads,
        HEAD_DIM=heads.head_dim,
        ROTARY_DIM=rotary_dim,
        ALL_HEADS=all_heads,
        INPUT_HEADS=row_size // heads.head_dim,
        VALUES_FROM_KEYS=options.kv == "values_from_keys",
        NORM_VALUES=options.norm_values,
        NUM_PARTIALS=num_partials,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=triton.next_power_of_2(max(rotary_dim // 2, 1)),
        BLOCK_PASS=triton.next_power_of_2(max(heads.head_dim - rotary_dim, 1)),
        BLOCK_D=triton.next_power_of_2(heads.head_dim),
    )
    return q, gates
