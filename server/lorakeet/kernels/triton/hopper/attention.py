"""The kernel, which gives each warp its role, and its launch."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from lorakeet.kernels.batch import Batch, Ints
from lorakeet.kernels.kv_cache import CacheSpec
from lorakeet.kernels.triton.attention_prefill import (
    plan_tiles,
)
from lorakeet.kernels.triton.attention_tiles import BLOCK_SIZE
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.hopper.consumer import consumer
from lorakeet.kernels.triton.hopper.producers import QUERY_WARPS, SWIZZLE_COLUMNS, kv_producer, query_producer
from lorakeet.kernels.triton.hopper.rings import new_ring
from lorakeet.kernels.triton.hopper.work_items import (
    CONSUMER_ROWS,
    NUM_CONSUMERS,
)
from lorakeet.kernels.triton.launch_config import LaunchConfig

_TMA_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)


@gluon.jit(do_not_specialize=["num_items"])
def attention_prefill_hopper(
    tiles_ptr: gl.tensor,
    block_tables_ptr: gl.tensor,
    q_ptr: gl.tensor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    out_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    scale: gl.tensor,
    num_items: gl.tensor,
    NUM_HEADS: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    SOFTCAP: gl.constexpr,
    WINDOW: gl.constexpr,
    GATED: gl.constexpr,
    BLOCK_D: gl.constexpr,
    BLOCK_N: gl.constexpr,
    Q_SLOTS: gl.constexpr,
    KV_SLOTS: gl.constexpr,
) -> None:
    """One program takes its share of the items. An item is one tile of one KV head's packed queries."""
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    q_rings = (
        new_ring(dtype, Q_SLOTS, CONSUMER_ROWS, BLOCK_D, 32 * QUERY_WARPS, 1),
        new_ring(dtype, Q_SLOTS, CONSUMER_ROWS, BLOCK_D, 32 * QUERY_WARPS, 1),
    )
    k_ring = new_ring(dtype, KV_SLOTS, BLOCK_N, BLOCK_D, 1, NUM_CONSUMERS)
    v_ring = new_ring(dtype, KV_SLOTS, BLOCK_N, BLOCK_D, 1, NUM_CONSUMERS)
    gl.warp_specialize(
        [
            (consumer, (
                q_rings[0], k_ring, v_ring, tiles_ptr, out_ptr, sinks_ptr, num_items, scale,
                0 * CONSUMER_ROWS, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, SOFTCAP, WINDOW, GATED,
            )),
            (consumer, (
                q_rings[1], k_ring, v_ring, tiles_ptr, out_ptr, sinks_ptr, num_items, scale,
                CONSUMER_ROWS, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM, SOFTCAP, WINDOW, GATED,
            )),
            (query_producer, (q_rings, tiles_ptr, q_ptr, num_items, NUM_HEADS, NUM_KV_HEADS, HEAD_DIM)),
            (kv_producer, (
                k_ring, v_ring, k_desc, v_desc, tiles_ptr, block_tables_ptr, num_items,
                NUM_HEADS, NUM_KV_HEADS, WINDOW,
            )),
        ],
        worker_num_warps=[4, QUERY_WARPS, 1],
        worker_num_regs=[224, 56, 56],
    )  # fmt: skip


def config_name(spec: CacheSpec) -> str | None:
    """None for what this kernel cannot take: MLA, heads above 256 or not 16-byte aligned, an FP8 cache."""
    heads = spec.heads
    if heads.latent_dim or heads.head_dim > 256 or heads.head_dim % 16 or spec.dtype.itemsize != 2:
        return None
    return f"prefill_hopper/{_block_d(spec)}"


def _block_d(spec: CacheSpec) -> int:
    return next(size for size in (64, 128, 256) if spec.heads.head_dim <= size)


class HopperPrefill:
    """For one cache group."""

    def __init__(self, gpu: Gpu, spec: CacheSpec, config: LaunchConfig) -> None:
        self._gpu, self._spec, self._config = gpu, spec, config

    def plan(self, batch: Batch, table_offsets: Ints) -> Ints:
        return plan_tiles(batch, self._spec.heads, NUM_CONSUMERS.value * CONSUMER_ROWS.value, table_offsets)

    def run(
        self,
        *,
        tiles: Tensor,
        block_tables: Tensor,
        q: Tensor,
        q_rope: Tensor | None,
        cache: Tensor,
        out: Tensor,
        sinks: Tensor | None,
        gated: bool,
    ) -> None:
        heads, block_d = self._spec.heads, _block_d(self._spec)
        box = [1, BLOCK_SIZE.value, SWIZZLE_COLUMNS.value]
        k_desc, v_desc = (
            TensorDescriptor.from_tensor(half.flatten(0, 1), box, _TMA_LAYOUT) for half in cache
        )
        num_items = len(tiles) * heads.num_kv_heads
        self._gpu.launch(
            attention_prefill_hopper,
            min(num_items, self._gpu.num_sms),
            tiles_ptr=tiles,
            block_tables_ptr=block_tables,
            q_ptr=q,
            k_desc=k_desc,
            v_desc=v_desc,
            out_ptr=out,
            sinks_ptr=sinks,
            GATED=gated,
            scale=heads.scale,
            num_items=num_items,
            NUM_HEADS=heads.num_heads,
            NUM_KV_HEADS=heads.num_kv_heads,
            HEAD_DIM=heads.head_dim,
            SOFTCAP=heads.softcap,
            WINDOW=self._spec.window,
            BLOCK_D=block_d,
            BLOCK_N=self._config.block_n,
            Q_SLOTS=1 if block_d > 128 or self._config.num_stages > 2 else 2,
            KV_SLOTS=self._config.num_stages,
            num_warps=4,
        )
