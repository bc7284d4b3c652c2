"""MLA's RoPE, latent norm and write to the KV cache. A row whose slot is negative stores nothing."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels.backend import Norm, Partials
from lorakeet.kernels.kv_cache import AttentionHeads
from lorakeet.kernels.triton.adapter_table import ENTRY_GAIN, RowAdapters, load_adapter_vector
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.partials import load_partials
from lorakeet.kernels.triton.pdl import pdl_launch_dependents, pdl_wait
from lorakeet.kernels.triton.quantized.fp8 import as_bytes, to_stored


@triton.jit
def rope_interleaved(
    source_ptrs: tl.tensor,
    target_ptrs: tl.tensor,
    row_mask: tl.tensor,
    cos_sin_ptr: tl.tensor,
    partial_stride: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
) -> None:
    """Rotates adjacent pairs, and stores them as two halves.

    Queries and keys agree, so q . k is unchanged.
    """
    column = tl.arange(0, BLOCK_HALF)[None, :]
    mask = column < ROTARY_DIM // 2
    cos, sin = tl.load(cos_sin_ptr + column, mask), tl.load(cos_sin_ptr + ROTARY_DIM // 2 + column, mask)
    first = load_partials(source_ptrs, 2 * column, mask & row_mask, partial_stride, NUM_PARTIALS)
    second = load_partials(source_ptrs, 2 * column + 1, mask & row_mask, partial_stride, NUM_PARTIALS)
    tl.store(target_ptrs + column, to_stored(first * cos - second * sin, target_ptrs), mask & row_mask)
    tl.store(
        target_ptrs + ROTARY_DIM // 2 + column,
        to_stored(second * cos + first * sin, target_ptrs),
        mask & row_mask,
    )


@triton.jit(do_not_specialize=["num_rows", "module"])
def attention_store_latent(
    qkv_ptr: tl.tensor,
    cos_sin_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    q_nope_ptr: tl.tensor,
    q_rope_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    module: tl.tensor,
    eps: tl.tensor,
    adapters_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    num_rows: tl.tensor,
    NUM_HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    NUM_PARTIALS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one row: [q_nope, q_rope] for each head, and then [latent, k_rope]."""
    pdl_launch_dependents(PDL)
    ROW_SIZE: tl.constexpr = NUM_HEADS * (NOPE_DIM + ROTARY_DIM) + LATENT_DIM + ROTARY_DIM
    row, stride = tl.program_id(0).to(tl.int64), num_rows * ROW_SIZE
    slot = tl.load(slot_mapping_ptr + row).to(tl.int64)
    cos_sin_ptr += tl.load(positions_ptr + row).to(tl.int64) * ROTARY_DIM
    head, column = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_NOPE)[None, :]
    latent_column = tl.arange(0, BLOCK_LATENT)
    latent_mask = latent_column < LATENT_DIM
    weight = tl.load(weight_ptr + latent_column, latent_mask)
    weight = load_adapter_vector(
        weight, adapters_ptr, pool_ptr, row, module, latent_column, latent_mask, ENTRY_GAIN
    )
    q_ptrs = qkv_ptr + row * ROW_SIZE + head * (NOPE_DIM + ROTARY_DIM)
    key_ptr = qkv_ptr + (row + 1) * ROW_SIZE - ROTARY_DIM - LATENT_DIM
    pdl_wait(PDL)
    mask, index = (head < NUM_HEADS) & (column < NOPE_DIM), row * NUM_HEADS + head
    q_nope = load_partials(q_ptrs, column, mask, stride, NUM_PARTIALS)  # [BLOCK_HEADS, BLOCK_NOPE]
    tl.store(q_nope_ptr + index * NOPE_DIM + column, q_nope, mask)
    rope_interleaved(
        q_ptrs + NOPE_DIM, q_rope_ptr + index * ROTARY_DIM, head < NUM_HEADS, cos_sin_ptr, stride,
        ROTARY_DIM, BLOCK_HALF, NUM_PARTIALS,
    )  # fmt: skip
    cache_ptr += slot * (LATENT_DIM + ROTARY_DIM)
    latent = load_partials(key_ptr, latent_column, latent_mask, stride, NUM_PARTIALS)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT_DIM + eps) * weight
    tl.store(cache_ptr + latent_column, to_stored(latent, cache_ptr), latent_mask & (slot >= 0))
    rope_interleaved(
        key_ptr + LATENT_DIM, cache_ptr + LATENT_DIM, slot >= 0, cos_sin_ptr, stride,
        ROTARY_DIM, BLOCK_HALF, NUM_PARTIALS,
    )  # fmt: skip


def store_latent(
    gpu: Gpu,
    adapters: RowAdapters,
    *,
    qkv: Partials,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: Tensor,
    heads: AttentionHeads,
    norm: Norm,
) -> tuple[Tensor, Tensor]:
    (num_partials, num_rows, row_size), rotary_dim = qkv.shape, cos_sin.shape[1]
    nope_dim = (row_size - heads.head_dim) // heads.num_heads - rotary_dim
    q_nope, q_rope = (qkv.new_empty(num_rows, heads.num_heads, size) for size in (nope_dim, rotary_dim))
    gpu.launch(
        attention_store_latent,
        num_rows,
        qkv_ptr=qkv,
        cos_sin_ptr=cos_sin,
        positions_ptr=positions,
        slot_mapping_ptr=slot_mapping,
        q_nope_ptr=q_nope,
        q_rope_ptr=q_rope,
        cache_ptr=as_bytes(cache),
        weight_ptr=norm.weight,
        module=norm.module,
        eps=norm.eps,
        adapters_ptr=adapters.addresses,
        pool_ptr=adapters.pool,
        num_rows=num_rows,
        NUM_HEADS=heads.num_heads,
        NOPE_DIM=nope_dim,
        LATENT_DIM=heads.latent_dim,
        ROTARY_DIM=rotary_dim,
        NUM_PARTIALS=num_partials,
        BLOCK_HEADS=triton.next_power_of_2(heads.num_heads),
        BLOCK_NOPE=triton.next_power_of_2(nope_dim),
        BLOCK_LATENT=triton.next_power_of_2(heads.latent_dim),
        BLOCK_HALF=triton.next_power_of_2(rotary_dim // 2),
    )
    return q_nope, q_rope
