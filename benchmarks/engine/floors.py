"""The least time that the GPU's memory bandwidth and FLOPs allow."""

import math

import torch

from benchmarks.workload import PROMPT_TOKENS
from lorakeet.kernels.kv_cache import BLOCK_SIZE, CacheSpec
from lorakeet.models.layout import Layout

# Measured on an H100 80GB HBM3: a large read, and a large bfloat16 matmul.
BYTES_PER_SECOND = 3.03e12
FLOPS = 798e12

_MEAN_CONTEXT = PROMPT_TOKENS + (8 + 136) / 2


def _parameters(layout: Layout, tokens: int, rank: int = 0, experts: bool = True) -> float:
    """Of the layers' matrices that so many tokens use; or, with a rank, of an adapter on them.

    Routing is uniform.
    """
    routed = layout.spec.experts
    met = (1 - (1 - routed.routing.top_k / routed.num_experts) ** tokens) * experts if routed else 0
    return sum(
        (rank * sum(shape) if rank else math.prod(shape)) * (met if ".experts." in module else 1)
        for module, shape in layout.shapes.items()
    )


def decode_ms(layout: Layout, batch: int, adapters: int = 0, experts: bool = False) -> float:
    """A step reads the weights, the KV cache and each distinct adapter once."""
    spec, cache_spec = layout.spec, CacheSpec(layout.heads, torch.bfloat16)
    cache = batch * _MEAN_CONTEXT * spec.num_layers * math.prod(cache_spec.shape(1)) / BLOCK_SIZE
    own = adapters and adapters * _parameters(layout, batch // adapters, 16, experts)
    return (
        2
        * (_parameters(layout, batch) + spec.vocab_size * spec.hidden_size + cache + own)
        / BYTES_PER_SECOND
        * 1e3
    )


def prefill_ms(layout: Layout, prompts: int, adapters: bool = False) -> float:
    """Only the layers' matmuls are counted."""
    numbers = _parameters(layout, 1) + adapters * _parameters(layout, 1, 16, False)
    return 2 * numbers * prompts * PROMPT_TOKENS / FLOPS * 1e3


def tokens_per_second(layout: Layout, adapters: int = 0, experts: bool = False) -> float:
    ms = prefill_ms(layout, 512, bool(adapters)) + 2 * 127 * decode_ms(layout, 256, adapters, experts)
    return 512 * 128 / ms * 1e3
