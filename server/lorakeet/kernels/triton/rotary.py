"""From a product to queries, and to keys and values in the cache. A negative slot stores nothing."""

import triton
import triton.language as tl
from torch import Tensor

from lorakeet.kernels import batch
from lorakeet.kernels.backend import AttentionHeads, Norm, Partials
from lorakeet.kernels.triton.adapter_table import GAIN, RowAdapterTable, own_or
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.pdl import load_partials, pdl_launch_dependents, pdl_wait

BLOCK_SIZE = tl.constexpr(batch.BLOCK_SIZE)
HEADS = tl.constexpr(16)


@triton.jit
def normed(
    x: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    factor: tl.tensor,
    roles: tl.tuple,
    norms: tl.tuple,
    adapters: tl.tensor,
    pool: tl.tensor,
) -> tl.tensor:
    is_query, is_value = roles
    query_gains, key_gains, query_module, key_module, row = norms
    query_gain = tl.load(query_gains + column, inside)
    query_gain = own_or(query_gain, adapters, pool, row, query_module, column, inside, GAIN)
    key_gain = own_or(
        tl.load(key_gains + column, inside), adapters, pool, row, key_module, column, inside, GAIN
    )
    return tl.where(is_value, x, x * factor * tl.where(is_query, query_gain, key_gain))


@triton.jit
def store_heads(
    x: tl.tensor, column: tl.tensor, inside: tl.tensor, roles: tl.tuple, targets: tl.tuple
) -> None:
    is_query, is_value = roles
    queries, keys, values, stored = targets
    tl.store(queries + column, x, inside & is_query)
    tl.store(keys + column, x, inside & stored & ~is_query & ~is_value)
    tl.store(values + column, x, inside & stored & is_value)


@triton.jit(do_not_specialize=["rows", "query_module", "key_module"])
def attention_rotate_and_store(
    qkv: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    query_module: tl.tensor,
    key_module: tl.tensor,
    eps: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    rows: tl.tensor,
    QUERIES: tl.constexpr,
    KV: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TERMS: tl.constexpr,
    HALF: tl.constexpr,
    REST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes HEADS of one row's query, key and value heads.

    A head is the two halves that turn, each padded to HALF, and the rest, padded to REST.
    """
    pdl_launch_dependents(PDL)
    ALL: tl.constexpr = QUERIES + 2 * KV
    BLOCKS: tl.constexpr = (ALL + HEADS - 1) // HEADS
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    head = tl.program_id(0) % BLOCKS * HEADS + tl.arange(0, HEADS)[:, None]
    column, later = tl.arange(0, HALF)[None, :], ROTARY_DIM + tl.arange(0, REST)[None, :]
    turning, staying = column < ROTARY_DIM // 2, later < SIZE
    slot = tl.load(slots + row).to(tl.int64)
    angles = rotary + tl.load(positions + row).to(tl.int64) * ROTARY_DIM + column
    roles = (head < QUERIES, head >= QUERIES + KV)
    cos = tl.where(roles[1], 1.0, tl.load(angles, turning))
    sin = tl.where(roles[1], 0.0, tl.load(angles + ROTARY_DIM // 2, turning))
    qkv += (row * ALL + head) * SIZE
    stride, present = rows * (ALL * SIZE), head < ALL
    pdl_wait(PDL)
    first = load_partials(qkv, column, turning & present, stride, TERMS)
    second = load_partials(qkv, ROTARY_DIM // 2 + column, turning & present, stride, TERMS)
    if ROTARY_DIM < SIZE:
        rest = load_partials(qkv, later, staying & present, stride, TERMS)
    if query_gains is not None:
        squares = tl.sum(first * first + second * second, 1)
        if ROTARY_DIM < SIZE:
            squares += tl.sum(rest * rest, 1)
        factor = tl.rsqrt(squares / SIZE + eps)[:, None]
        norms = (query_gains, key_gains, query_module, key_module, row)
        first = normed(first, column, turning, factor, roles, norms, adapters, pool)
        second = normed(second, ROTARY_DIM // 2 + column, turning, factor, roles, norms, adapters, pool)
        if ROTARY_DIM < SIZE:
            rest = normed(rest, later, staying, factor, roles, norms, adapters, pool)
    cached = ((slot // BLOCK_SIZE * KV + (head - QUERIES) % KV) * BLOCK_SIZE + slot % BLOCK_SIZE) * SIZE
    targets = (queries + (row * QUERIES + head) * SIZE, keys + cached, values + cached, present & (slot >= 0))
    store_heads(first * cos - second * sin, column, turning, roles, targets)
    store_heads(second * cos + first * sin, ROTARY_DIM // 2 + column, turning, roles, targets)
    if ROTARY_DIM < SIZE:
        store_heads(rest, later, staying, roles, targets)


def rotate_and_store(
    gpu: Gpu,
    owners: RowAdapterTable,
    qkv: Partials,
    rotary: Tensor,
    places: tuple[Tensor, Tensor],
    cache: Tensor,
    heads: AttentionHeads,
    norms: tuple[Norm, Norm] | None,
) -> Tensor:
    """Returns the queries, [rows, heads.queries, heads.size]."""
    (terms, rows, _), rotary_dim = qkv.shape, rotary.shape[1]
    queries = cache.new_empty(rows, heads.num_heads, heads.head_dim)
    if norms:
        norming = (norms[0].weight, norms[1].weight, norms[0].module, norms[1].module, norms[0].eps, *owners)
    gpu.launch(
        attention_rotate_and_store,
        rows * triton.cdiv(heads.num_heads + 2 * heads.num_kv_heads, HEADS.value),
        *(qkv, rotary, *places, queries, cache[0], cache[1]),
        *(norming if norms else (None, None, 0, 0, 0.0, None, None)),
        *(rows, heads.num_heads, heads.num_kv_heads, heads.head_dim, rotary_dim, terms),
        *(triton.next_power_of_2(max(size, 1)) for size in (rotary_dim // 2, heads.head_dim - rotary_dim)),
    )
    return queries


@triton.jit
def turn_pairs(
    source: tl.tensor,
    target: tl.tensor,
    present: tl.tensor,
    angles: tl.tensor,
    stride: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    HALF: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    """Adjacent pairs are stored as two halves. Queries and keys agree in that, so their products hold."""
    column = tl.arange(0, HALF)[None, :]
    turning = column < ROTARY_DIM // 2
    cos, sin = tl.load(angles + column, turning), tl.load(angles + ROTARY_DIM // 2 + column, turning)
    first = load_partials(source, 2 * column, turning & present, stride, TERMS)
    second = load_partials(source, 2 * column + 1, turning & present, stride, TERMS)
    tl.store(target + column, first * cos - second * sin, turning & present)
    tl.store(target + ROTARY_DIM // 2 + column, second * cos + first * sin, turning & present)


@triton.jit(do_not_specialize=["rows", "module"])
def attention_store_latent(
    partials: tl.tensor,
    rotary: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    plain: tl.tensor,
    rotated: tl.tensor,
    keys: tl.tensor,
    gains: tl.tensor,
    module: tl.tensor,
    eps: tl.tensor,
    adapters: tl.tensor,
    pool: tl.tensor,
    rows: tl.tensor,
    QUERIES: tl.constexpr,
    PLAIN: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    TERMS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    PLAIN_BLOCK: tl.constexpr,
    LATENT_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program takes one row."""
    pdl_launch_dependents(PDL)
    WIDTH: tl.constexpr = QUERIES * (PLAIN + ROTARY_DIM) + LATENT + ROTARY_DIM
    row, stride = tl.program_id(0).to(tl.int64), rows * WIDTH
    slot = tl.load(slots + row).to(tl.int64)
    angles = rotary + tl.load(positions + row).to(tl.int64) * ROTARY_DIM
    head, column = tl.arange(0, QUERY_BLOCK)[:, None], tl.arange(0, PLAIN_BLOCK)[None, :]
    depth = tl.arange(0, LATENT_BLOCK)
    gain = own_or(
        tl.load(gains + depth, depth < LATENT), adapters, pool, row, module, depth, depth < LATENT, GAIN
    )
    queries, key = (
        partials + row * WIDTH + head * (PLAIN + ROTARY_DIM),
        partials + (row + 1) * WIDTH - ROTARY_DIM - LATENT,
    )
    pdl_wait(PDL)
    inside, pair = (head < QUERIES) & (column < PLAIN), row * QUERIES + head
    tl.store(plain + pair * PLAIN + column, load_partials(queries, column, inside, stride, TERMS), inside)
    turn_pairs(
        queries + PLAIN, rotated + pair * ROTARY_DIM, head < QUERIES, angles, stride, ROTARY_DIM, HALF, TERMS
    )
    keys += slot * (LATENT + ROTARY_DIM)
    latent = load_partials(key, depth, depth < LATENT, stride, TERMS)
    latent *= tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * gain
    tl.store(keys + depth, latent, (depth < LATENT) & (slot >= 0))
    turn_pairs(key + LATENT, keys + LATENT, slot >= 0, angles, stride, ROTARY_DIM, HALF, TERMS)


def store_latent(
    gpu: Gpu,
    owners: RowAdapterTable,
    partials: Partials,
    rotary: Tensor,
    places: tuple[Tensor, Tensor],
    cache: Tensor,
    heads: AttentionHeads,
    norm: Norm,
) -> tuple[Tensor, Tensor]:
    (terms, rows, width), rotary_dim = partials.shape, rotary.shape[1]
    size = (width - heads.head_dim) // heads.num_heads - rotary_dim
    plain, rotated = (cache.new_empty(rows, heads.num_heads, part) for part in (size, rotary_dim))
    gpu.launch(
        *(attention_store_latent, rows, partials, rotary, *places, plain, rotated, cache),
        *(
            norm.weight,
            norm.module,
            norm.eps,
            *owners,
            rows,
            heads.num_heads,
            size,
            heads.latent_dim,
            rotary_dim,
            terms,
        ),
        *map(triton.next_power_of_2, (heads.num_heads, size, heads.latent_dim, rotary_dim // 2)),
    )
    return plain, rotated
