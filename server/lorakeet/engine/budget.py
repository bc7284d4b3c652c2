"""Divides one rank's memory among weights, activations, adapters and the KV cache, before allocating."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet.common.errors import ModelError
from lorakeet.engine import kv_budget
from lorakeet.engine.block_manager import BlockManager
from lorakeet.engine.block_pool import BlockPool
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.state_manager import StateManager
from lorakeet.engine.structured.limits import HOST_MEMORY_BYTES as GRAMMAR_WORKERS_BYTES
from lorakeet.kernels.kv_cache import CacheSpec, StateSpec, blocks_for
from lorakeet.kernels.packed import ENTRY, UNIT, units
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec
from lorakeet.models.weights import unquantized_modules
from lorakeet.workers.fork_server import TOTAL_MEMORY_BYTES as TEXT_WORKERS_BYTES

logger = logging.getLogger(__name__)

GIB = 1 << 30
_BYTES_PER_LOGIT = 12
"""A step's logits, their processed float32 copy, and log-probabilities."""
_BYTES_PER_TOKEN_COUNT = 4
_ROPE_ALLOWANCE = GIB // 2
"""RoPE's tables come out of what is left for the libraries, up to this size."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The same for every rank."""

    device_type: str
    dtype: torch.dtype
    memory_bytes: int
    weight_bytes: int
    adapter_device_bytes: int
    adapter_host_bytes: int
    num_blocks: dict[CacheSpec, int]
    """For each cache group."""
    num_state_slots: int
    cache_bytes: int
    """Of those blocks and slots together."""
    max_model_len: int
    requested_model_len: int
    """Before the KV cache limited it. The layers declare their caches for this length."""
    max_num_seqs: int
    max_num_batched_tokens: int

    def block_manager(self, prefix_cache: bool) -> BlockManager:
        pools = (BlockPool(num_blocks, cache.window) for cache, num_blocks in self.num_blocks.items())
        if self.num_state_slots:
            return StateManager(pools, self.max_num_batched_tokens, prefix_cache, self.num_state_slots)
        return BlockManager(pools, self.max_num_batched_tokens, prefix_cache)


def plan(config: EngineConfig) -> tuple[Layout, Budget]:
    """Needs only the model's `config.json`, but sizes quantized weights by their files once it has those.

    The layout is rank 0's.
    """
    tp_size = config.tensor_parallel_size
    spec, cuda = read_spec(Path(config.model), config.quantization), _use_cuda(config)
    layout = Layout(spec, 0, tp_size, fp8_cache=config.kv_cache_dtype == "fp8")
    dtype = _choose_dtype(config, layout, cuda)
    model_len = config.max_model_len or spec.max_positions
    if model_len > spec.max_positions:
        raise ModelError(
            f"--max-model-len is {model_len:,}, but the model knows {spec.max_positions:,} positions"
        )
    max_num_batched_tokens = max(config.max_num_batched_tokens or (8192 if cuda else 512), 2)
    max_num_seqs = min(config.max_num_seqs, max_num_batched_tokens)

    host = (config.memory_limit_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) // tp_size
    has_quantized_files = spec.quantization and not config.random_weights
    weights = layout.weight_bytes(
        dtype, unquantized_modules(Path(config.model), spec) if has_quantized_files else None
    )
    activations = 2 * max_num_batched_tokens * _activations_per_token(layout) * dtype.itemsize
    activations += _BYTES_PER_LOGIT * max(max_num_seqs, 256) * spec.vocab_size
    activations += max(sum(rotary.table_bytes(model_len) for rotary in spec.rotaries) - _ROPE_ALLOWANCE, 0)
    if spec.quantization:
        activations += _quantized_workspace(layout, dtype, max_num_batched_tokens)
    if cuda:
        free, memory = torch.cuda.mem_get_info(0)
        # 1 GiB is left for CUDA graphs, the libraries' workspaces and NCCL's buffers.
        usable = min(free, int(memory * config.gpu_memory_utilization) - (memory - free)) - GIB
    else:
        # The Python processes of this rank and of the front end count against a pod's limit too.
        memory, usable = host, host - GIB // 2 - GIB // 2 // tp_size
    spare = usable - weights - activations
    adapters = config.adapter_device_bytes or max(min(spare // 8, 16 * GIB if cuda else GIB), 0)
    adapters = max(units(adapters), units(layout.entries * ENTRY.itemsize)) * UNIT
    host_adapters = max((config.adapter_host_bytes or 0) // tp_size or min(2 * adapters, host // 4), UNIT)
    spare -= adapters if cuda else adapters + host_adapters

    # Only some requests use these. They are set aside, but never so that a small pod could not start.
    ceilings = _BYTES_PER_TOKEN_COUNT * max_num_seqs * spec.vocab_size
    if not cuda:
        ceilings += min((GRAMMAR_WORKERS_BYTES + TEXT_WORKERS_BYTES) // tp_size, max(spare, 0) // 3)
    caches = layout.cache_specs(dtype, model_len)
    block_bytes = sum(cache.block_bytes for cache in caches)
    slot_bytes = sum(state.slot_bytes(dtype) for state in layout.state_specs)
    sequence_bytes = blocks_for(model_len) * block_bytes
    kept = sequence_bytes + 2 * slot_bytes
    if cuda and not config.max_model_len:
        kept = min(kept, 2 * spare // 3)
    spare -= min(ceilings, max(spare - max(kept, 2 * (block_bytes + slot_bytes)), 0))

    cache_bytes = max(config.kv_cache_bytes or (spare if cuda else min(spare, 4 * GIB)), 0)
    states = kv_budget.StateBudget(0, max_num_seqs)
    if slot_bytes:
        states = kv_budget.divide_states(
            slot_bytes,
            cache_bytes,
            required_kv_bytes=sequence_bytes if config.max_model_len else 0,
            max_num_seqs=max_num_seqs,
            prefix_cache=config.prefix_cache,
        )
    state_bytes = states.num_slots * slot_bytes
    kv = kv_budget.divide(
        caches,
        max(cache_bytes - state_bytes, 0),
        max_model_len=model_len,
        length_is_required=config.max_model_len is not None,
        max_num_seqs=states.max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
    )
    if min(kv.num_blocks.values()) < 2:
        way_out = (
            "Use more GPUs (--tensor-parallel-size)" if cuda else "Give it more memory, or --dtype bfloat16"
        )
        weight_format = spec.quantization or dtype
        if not spec.quantization:
            way_out += ", or --quantization fp8"
        raise ModelError(
            f"the model does not fit: on each rank its weights take {weights / GIB:.1f} GiB in "
            f"{weight_format}, a step {activations / GIB:.1f} GiB and adapters {adapters / GIB:.1f} GiB, and "
            f"{usable / GIB:.1f} GiB of {memory / GIB:.1f} GiB can be used. {way_out}"
        )
    if kv.max_model_len < model_len:
        if config.max_model_len:
            raise ModelError(
                f"--max-model-len is {model_len:,}, but the KV cache has room for "
                f"{kv.max_model_len:,} tokens. Lower it, or give the server more memory"
            )
        logger.warning(
            "The context is limited to the %s tokens that the KV cache holds", f"{kv.max_model_len:,}"
        )
    if states.max_num_seqs < max_num_seqs:
        logger.warning(
            "At most %d sequences run at once: each needs %.0f MiB for its recurrent state",
            states.max_num_seqs,
            slot_bytes / 2**20,
        )
    return layout, Budget(
        device_type="cuda" if cuda else "cpu",
        dtype=dtype,
        memory_bytes=memory,
        weight_bytes=weights,
        adapter_device_bytes=adapters,
        adapter_host_bytes=host_adapters,
        num_blocks=kv.num_blocks,
        num_state_slots=states.num_slots,
        cache_bytes=state_bytes + sum(cache.block_bytes * kv.num_blocks[cache] for cache in caches),
        max_model_len=kv.max_model_len,
        requested_model_len=model_len,
        max_num_seqs=states.max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
    )


def _activations_per_token(layout: Layout) -> int:
    """The most elements that a forward pass holds at once for one token."""
    spec, tp_size, sizes = layout.spec, layout.tp_size, []
    for layer in spec.layers:
        mlp = 5 * layer.mlp_width // tp_size
        if experts := layer.experts:
            mlp += experts.routing.top_k * (3 * experts.width // tp_size + 2 * spec.hidden_size)
        if isinstance(state := layer.attention, StateSpec):
            # The projections and the convolution's output; then z, the recurrence's own rows and its result.
            attention = (
                2 * state.conv_channels + state.num_value_heads * (3 * state.value_dim + 128)
            ) // tp_size
        else:
            heads = layout.heads_of(state)
            attention = (3 + spec.family.gated_attention) * heads.num_heads * heads.head_dim
        sizes += [mlp, attention]
    return max(sizes) + 6 * spec.hidden_size + 3 * spec.num_layers * spec.per_layer_input_size


def _quantized_workspace(layout: Layout, dtype: torch.dtype, num_tokens: int) -> int:
    """A prefill dequantizes one matrix at a time, and copies its input to quantize or to reorder it."""
    dense = [stack.parts for stack in layout.stacks.values() if not stack.groups]
    sizes = ((sum(len(part.rows) for part in parts) + num_tokens) * len(parts[0].columns) for parts in dense)
    return max(sizes) * dtype.itemsize


def _use_cuda(config: EngineConfig) -> bool:
    num_gpus = torch.cuda.device_count()
    if config.device == "cpu" or (config.device == "auto" and not num_gpus):
        return False
    if num_gpus < (1 if config.share_gpu else config.tensor_parallel_size):
        raise ModelError(
            f"{config.tensor_parallel_size} CUDA device(s) are needed, and torch {torch.__version__} sees "
            f"{num_gpus}. To serve without a GPU, pass --device cpu"
        )
    return True


def _choose_dtype(config: EngineConfig, layout: Layout, cuda: bool) -> torch.dtype:
    """A CPU defaults to float32, since most multiply 16-bit types several times more slowly."""
    has_bfloat16 = not cuda or torch.cuda.get_device_capability(0) >= (8, 0)
    model_type = layout.spec.config.model_type
    overflows = layout.spec.family.overflows_float16
    if config.dtype == "bfloat16" and not has_bfloat16:
        other = "float32" if overflows else "float16"
        raise ModelError(f"the {torch.cuda.get_device_name(0)} has no bfloat16. Pass --dtype {other}")
    if config.dtype == "float16" and overflows:
        other = "bfloat16" if has_bfloat16 else "float32"
        raise ModelError(f"the activations of {model_type} models overflow float16. Pass --dtype {other}")
    if config.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[config.dtype]
    if not cuda or (overflows and not has_bfloat16):
        return torch.float32
    saved_as_float16 = layout.spec.config.dtype == torch.float16 and not overflows
    return torch.float16 if saved_as_float16 or not has_bfloat16 else torch.bfloat16
