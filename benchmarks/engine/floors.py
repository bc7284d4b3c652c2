"""The least time that the GPU's memory bandwidth and FLOPs allow."""

import math

import torch

from benchmarks.workload import PROMPT_TOKENS
from lorakeet.kernels.kv_cache import BLOCK_SIZE
from lorakeet.models.layout import Layout

# Measured on an H100 80GB HBM3: a large read, and a large bfloat16 matmul.
BYTES_PER_SECOND = 3.03e12
FLOPS = 798e12

_MEAN_NEW_TOKENS = (8 + 136) / 2


def _share_used(layout: Layout, module: str, tokens: int) -> float:
    """The chance that so many tokens use a module. Routing is uniform."""
    routed = layout.spec.experts
    if routed and ".experts." in module:
        return 1 - (1 - routed.routing.top_k / routed.num_experts) ** tokens
    return 1


def _parameters(layout: Layout, tokens: int, rank: int = 0, experts: bool = True) -> float:
    """Of the layers' matrices that so many tokens use; or, with a rank, of an adapter on them."""
    return sum(
        (rank * sum(shape) if rank else math.prod(shape)) * _share_used(layout, module, tokens)
        for module, shape in layout.shapes.items()
        if experts or ".experts." not in module
    )


def _weight_bytes(layout: Layout, tokens: int) -> float:
    """Of the same matrices, as they are held."""
    total, quantization = 0.0, layout.spec.quantization
    for part in {part.module: part for part in layout.parts}.values():
        scheme = quantization and quantization.declared_scheme_of(part.module)
        size = scheme.nbytes(part, torch.bfloat16) if scheme else 2 * math.prod(part.shape)
        total += size * _share_used(layout, part.module, tokens)
    return total


def state_bytes(layout: Layout) -> int:
    return sum(state.slot_bytes(torch.bfloat16) for state in layout.state_specs)


def cache_bytes(layout: Layout, context: float) -> float:
    """What the layers read of one sequence: its keys and values within their windows, and its states."""
    specs = [layout.cache_spec(attention, torch.bfloat16, 1 << 30) for attention in layout.spec.attentions]
    keys_and_values = sum(min(context, spec.window or context) * spec.block_bytes for spec in specs)
    return keys_and_values / BLOCK_SIZE + state_bytes(layout)


def decode_ms(
    layout: Layout, batch: int, adapters: int = 0, experts: bool = False, prompt_tokens: int = PROMPT_TOKENS
) -> float:
    """A step reads the weights, the caches and each distinct adapter once, and writes recurrent states."""
    spec = layout.spec
    caches = batch * (cache_bytes(layout, prompt_tokens + _MEAN_NEW_TOKENS) + state_bytes(layout))
    own = adapters and adapters * _parameters(layout, batch // adapters, 16, experts)
    weights = _weight_bytes(layout, batch) + 2 * (spec.vocab_size * spec.hidden_size + own)
    return (weights + caches) / BYTES_PER_SECOND * 1e3


def prefill_ms(
    layout: Layout, prompts: int, adapters: bool = False, prompt_tokens: int = PROMPT_TOKENS
) -> float:
    """Only the layers' matmuls are counted."""
    numbers = _parameters(layout, 1) + adapters * _parameters(layout, 1, 16, False)
    return 2 * numbers * prompts * prompt_tokens / FLOPS * 1e3


def tokens_per_second(layout: Layout, adapters: int = 0, experts: bool = False) -> float:
    ms = prefill_ms(layout, 512, bool(adapters)) + 2 * 127 * decode_ms(layout, 256, adapters, experts)
    return 512 * 128 / ms * 1e3
