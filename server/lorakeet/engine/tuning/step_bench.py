"""A few layers of a model, with random weights and adapters, whose steps can be timed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch

from lorakeet.adapters.config import LoraConfig
from lorakeet.adapters.factors import LoraWeights
from lorakeet.adapters.match import Adapter
from lorakeet.adapters.pack import AdapterPacker
from lorakeet.adapters.tensors import LazyTensor
from lorakeet.kernels.backend import BackendConfig, KVCache
from lorakeet.kernels.batch import NO_ADAPTER, Batch, BlockTables, StateSlots
from lorakeet.kernels.kv_cache import BLOCK_SIZE
from lorakeet.kernels.packed import UNIT
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.models.layer_spec import AttentionSpec, LayerSpec
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.spec import ModelSpec
from lorakeet.models.weights import RandomWeights

CONTEXT, NUM_ADAPTERS, MAX_NUM_SEQS, MAX_TOKENS = 576, 32, 256, 8192
_WEIGHT_BYTES = 1 << 30
"""Far more than any GPU's L2 holds."""


class Workload(NamedTuple):
    num_seqs: int
    num_with_adapter: int = 0
    query_len: int = 1
    """1 is a decode at CONTEXT tokens. More is a whole prompt."""
    lora_rank: int = 16


def replay_ms(run: Callable[[], object], repeats: int = 7) -> float:
    """The median time on the GPU, replayed as a CUDA graph so that the host does not count."""
    run()
    torch.cuda.empty_cache()  # Earlier graphs' memory, which cannot be freed during a capture.
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    events = []
    for _ in range(repeats + 2):
        graph.replay()
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return float(np.median([before.elapsed_time(after) for before, after in pairwise(events[1:])]))


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def random_adapter(layout: Layout, rank: int, dtype: torch.dtype) -> torch.Tensor:
    """Packed, with LoRA on every projection."""

    def tensor(*shape: int) -> LazyTensor:
        return LazyTensor("random", shape, dtype, lambda: torch.randn(shape) * 0.02)

    modules = {
        name: LoraWeights(tensor(rank, shape[1]), tensor(shape[0], rank), 1)
        for name, shape in layout.shapes.items()
    }
    packer = AdapterPacker(Adapter(LoraConfig(), modules, {}, None), layout, dtype, None)
    packer.write([packed := torch.empty(packer.metadata.units * UNIT, dtype=torch.uint8)], 4)
    return packed


def _kinds_of_layer(spec: ModelSpec) -> list[LayerSpec]:
    """Each once, with no window. Beside layers with experts, the few dense ones are left out."""
    layers = (
        replace(layer, attention=replace(layer.attention, window=0))
        if isinstance(layer.attention, AttentionSpec)
        else layer
        for layer in spec.layers
        if layer.experts == spec.experts
    )
    return list(dict.fromkeys(layers))


class StepBench:
    def __init__(self, full_layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        spec = replace(full_layout.spec, vocab_size=256)
        weight_size = 1 if spec.quantization else dtype.itemsize
        layer_bytes = replace(full_layout, spec=spec).parameters * weight_size // spec.num_layers
        num_layers = min(max(-(-_WEIGHT_BYTES // layer_bytes), 2), spec.num_layers)
        kinds = _kinds_of_layer(spec)
        spec = replace(spec, layers=tuple(islice(cycle(kinds), max(num_layers, len(kinds)))))
        self._layout = layout = replace(full_layout, spec=spec)
        model = load_decoder(layout, RandomWeights(), MAX_TOKENS, dtype, device)
        self._model = model.without_collectives()
        num_blocks = dict.fromkeys(
            layout.cache_specs(dtype, MAX_TOKENS), MAX_NUM_SEQS * CONTEXT // BLOCK_SIZE
        )
        self._caches = model.allocate_caches(num_blocks, MAX_NUM_SEQS)
        for cache in self._caches:
            for tensor in [cache.tensor] if isinstance(cache, KVCache) else cache:
                tensor.copy_(torch.randn_like(tensor, dtype=dtype))
        self._config = BackendConfig(
            device=device,
            dtype=dtype,
            cache_specs=tuple(num_blocks),
            max_num_seqs=MAX_NUM_SEQS,
            max_model_len=MAX_TOKENS,
            num_modules=layout.entries,
            pool_bytes=0,
            state_spec=layout.state_spec,
        )
        self._input = torch.randn(MAX_TOKENS, spec.hidden_size, dtype=dtype, device=device)
        self._pools: dict[int, torch.Tensor] = {}
        self.has_experts = spec.experts is not None

    def step(self, gpu: Gpu, workload: Workload) -> Callable[[], object]:
        pool = self._pool(workload.lora_rank)
        backend = TritonBackend(self._config, gpu, pool)
        batch = _batch(workload, len(pool), len(self._config.cache_specs))
        graph = backend.graph_key(batch)
        ops, x = (
            backend.prepare(batch, graph),
            self._input[: graph.batch_size if graph else len(batch.token_ids)],
        )

        def run() -> None:
            if ops.lora:
                ops.lora.barriers.zero_()
            self._model.forward(replace(ops), x.clone(), self._caches)

        return run

    def _pool(self, rank: int) -> torch.Tensor:
        if rank not in self._pools:
            adapter = random_adapter(self._layout, rank, self._config.dtype)
            self._pools[rank] = adapter.to(self._config.device).repeat(NUM_ADAPTERS)
        return self._pools[rank]


def _batch(workload: Workload, pool_bytes: int, num_cache_groups: int) -> Batch:
    num_seqs, num_with_adapter, query_len, lora_rank = workload
    adapters = np.full(num_seqs, NO_ADAPTER, np.int32)
    adapters[:num_with_adapter] = (
        np.arange(num_with_adapter) % NUM_ADAPTERS * (pool_bytes // NUM_ADAPTERS // UNIT)
    )
    adapters.sort()
    query_lens, seq_len = np.full_like(adapters, query_len), CONTEXT if query_len == 1 else query_len
    blocks = np.arange(num_seqs * seq_len // BLOCK_SIZE, dtype=np.int32)
    slots = np.arange(num_seqs, dtype=np.int32)
    return Batch(
        token_ids=np.zeros(query_lens.sum(), np.int32),
        query_lens=query_lens,
        context_lens=seq_len - query_lens,
        adapters=adapters,
        lora_ranks=np.where(adapters == NO_ADAPTER, 0, lora_rank).astype(np.int32),
        block_tables=(BlockTables(blocks, blocks[:: seq_len // BLOCK_SIZE]),) * num_cache_groups,
        states=StateSlots(slots, slots, np.zeros_like(slots), np.empty((0, 3), np.int32)),
    )
