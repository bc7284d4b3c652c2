"""Compiles a model's kernels for a card that is not here, and prints the shared memory that each needs.

    python -m tests.support.compiling ARCHITECTURE DTYPE CONFIG_FOLDER...

It needs a process without the interpreter. Tensors are on the meta device, so nothing is computed.
"""

import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorakeet.engine.warmup import dummy_batch
from lorakeet.kernels.backend import BackendConfig, GraphKey, SamplingMetadata
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import table_for
from lorakeet.kernels.triton.transfer import read_from_host
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder, windows
from lorakeet.models.spec import read_spec
from lorakeet.models.weights import RandomWeights

META = torch.device("meta")


class _AbsentCard:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def _run(gpu, folder, dtype):
    layout = Layout(read_spec(folder))
    capacity = BackendConfig(
        META, dtype, layout.heads, frozenset(windows(layout, 8192)), 256, 4096, layout.entries, 64
    )
    backend = TritonBackend(capacity, gpu)
    model = load_decoder(layout, RandomWeights(), 8192, dtype, META)
    cache = torch.empty(layout.spec.num_layers, *layout.heads.cache_shape(16), dtype=dtype, device=META)
    cases = [(dummy_batch([2048], 0, True), None), (dummy_batch([1]), GraphKey(256, "many", True))]
    if not layout.spec.experts and not layout.spec.family.scaled_embedding:
        cases += [(dummy_batch([1]), GraphKey(32, load, False)) for load in ("base", "few", "many")]
    for batch, graph in cases:
        step = backend.begin(batch, graph)
        x = cache.new_empty(graph.rows if graph else len(batch.token_ids), layout.spec.hidden_size)
        step.embed(model.embedding, 0, x)
        model.forward(step, x, cache)
    ones = torch.ones(len(x), device=META)
    backend.sample(x @ model.head.T, SamplingMetadata(ones, ones, ones, ones.long()))
    gpu.launch(read_from_host, 1, ones.int(), ones.int(), 1, 256)


def main(architecture, dtype, *folders):
    triton.runtime.driver.set_active(_AbsentCard(int(architecture)))
    gpu, needs, run = (
        Gpu(int(architecture), 132, table_for(int(architecture)), compiled=[]),
        {},
        triton.JITFunction.run,
    )

    def record(function, *arguments, **options):
        kernel = run(function, *arguments, **options)
        needs[kernel.name] = max(needs.get(kernel.name, 0), kernel.metadata.shared)

    triton.JITFunction.run = record
    for folder in folders:
        _run(gpu, Path(folder), getattr(torch, dtype))
    print(json.dumps(needs))


if __name__ == "__main__":
    main(*sys.argv[1:])
