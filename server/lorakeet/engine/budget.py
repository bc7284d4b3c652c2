"""Divides one rank's memory among weights, adapters and the KV cache, before any of it is taken."""

import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from lorakeet.common.errors import ModelError
from lorakeet.engine.config import EngineConfig
from lorakeet.kernels.batch import BLOCK_SIZE
from lorakeet.kernels.packed import ENTRY, UNIT, units
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

logger = logging.getLogger(__name__)

GIB = 1 << 30


@dataclass(frozen=True)
class Budget:
    """The same for every rank."""

    device_type: str
    dtype: torch.dtype
    memory_bytes: int
    weight_bytes: int
    adapter_device_bytes: int
    adapter_host_bytes: int
    page_bytes: int
    pages: int
    max_model_len: int
    max_num_seqs: int
    max_tokens: int
    """In one step."""


def plan(config: EngineConfig) -> tuple[Layout, Budget]:
    """Needs only the model's `config.json`. The layout is the first rank's."""
    ranks = config.tensor_parallel_size
    layout = Layout(read_spec(Path(config.model)), 0, ranks)
    spec, cuda = layout.spec, _wants_cuda(config)
    dtype = _dtype(config, layout, cuda)
    longest = config.max_model_len or spec.max_positions
    if longest > spec.max_positions:
        raise ModelError(
            f"--max-model-len is {longest:,}, but the model knows {spec.max_positions:,} positions"
        )
    max_tokens = max(config.max_num_batched_tokens or (8192 if cuda else 512), 2)
    max_num_seqs = min(config.max_num_seqs, max_tokens)

    host = (config.memory_limit_bytes or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) // ranks
    weights = layout.parameters * dtype.itemsize
    scratch = (
        2 * max_tokens * _widest_row(layout) * dtype.itemsize + 12 * max(max_num_seqs, 256) * spec.vocab_size
    )
    if cuda:
        free, memory = torch.cuda.mem_get_info(0)
        # Beside the tensors lie the graphs, the libraries' workspaces and NCCL's buffers.
        usable = min(free, int(memory * config.gpu_memory_utilization) - (memory - free)) - GIB
    else:
        # The interpreters of the rank and of the front end take their part of a pod's limit.
        memory, usable = host, host - GIB // 2 - GIB // 2 // ranks
    spare = usable - weights - scratch
    adapters = config.adapter_device_bytes or max(min(spare // 8, 16 * GIB if cuda else GIB), 0)
    adapters = max(units(adapters), units(layout.entries * ENTRY.itemsize)) * UNIT
    staged = max((config.adapter_host_bytes or 0) // ranks or min(2 * adapters, host // 4), UNIT)
    spare -= adapters if cuda else adapters + staged

    page = spec.num_layers * math.prod(layout.heads.cache_shape(1)) * dtype.itemsize
    cache = config.kv_cache_bytes or (spare if cuda else min(spare, 4 * GIB))
    pages = min(cache // page, (max_num_seqs + 16) * -(-longest // BLOCK_SIZE))
    if pages < 2:
        raise ModelError(
            f"the model does not fit: on each rank its weights take {weights / GIB:.1f} GiB in {dtype}, "
            f"a step {scratch / GIB:.1f} GiB and adapters {adapters / GIB:.1f} GiB, and "
            f"{usable / GIB:.1f} GiB of {memory / GIB:.1f} GiB can be used. "
            + (
                "Use more GPUs (--tensor-parallel-size)"
                if cuda
                else "Give it more memory, or --dtype bfloat16"
            )
        )
    if pages * BLOCK_SIZE < longest:
        if config.max_model_len:
            raise ModelError(
                f"--max-model-len is {longest:,}, "
                f"but the KV cache has room for {pages * BLOCK_SIZE:,} tokens. "
                "Lower it, or give the server more memory"
            )
        longest = pages * BLOCK_SIZE
        logger.warning("The context is limited to the %s tokens that the KV cache holds", f"{longest:,}")
    return layout, Budget(
        *("cuda" if cuda else "cpu", dtype, memory, weights, adapters, staged),
        *(page, pages, longest, max_num_seqs, max_tokens),
    )


def _widest_row(layout: Layout) -> int:
    """The most numbers that a forward pass holds at once for one token."""
    spec, heads = layout.spec, layout.heads
    widths = [5 * spec.intermediate_size // layout.tp_size, 3 * heads.num_heads * heads.head_dim]
    if experts := spec.experts:
        routed = experts.routing.top_k * (3 * experts.width // layout.tp_size + 2 * spec.hidden_size)
        widths.append(routed + 5 * experts.shared_width // layout.tp_size)
    return max(widths) + 6 * spec.hidden_size


def _wants_cuda(config: EngineConfig) -> bool:
    cards = torch.cuda.device_count()
    if config.device == "cpu" or (config.device == "auto" and not cards):
        return False
    if cards < (1 if config.share_gpu else config.tensor_parallel_size):
        raise ModelError(
            f"{config.tensor_parallel_size} CUDA device(s) are needed, and torch {torch.__version__} sees "
            f"{cards}. To serve without a GPU, pass --device cpu"
        )
    return True


def _dtype(config: EngineConfig, layout: Layout, cuda: bool) -> torch.dtype:
    """Most CPUs multiply 16-bit numbers several times slower than float32."""
    has_bfloat16 = not cuda or torch.cuda.get_device_capability(0) >= (8, 0)
    if config.dtype == "bfloat16" and not has_bfloat16:
        raise ModelError(f"the {torch.cuda.get_device_name(0)} has no bfloat16. Pass --dtype float16")
    if config.dtype != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}[config.dtype]
    if not cuda:
        return torch.float32
    return torch.bfloat16 if has_bfloat16 and layout.spec.config.dtype != torch.float16 else torch.float16
