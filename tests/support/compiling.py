"""Compiles a model's kernels for a GPU that is not here, and prints the shared memory that each needs.

    python -m tests.support.compiling ARCHITECTURE DTYPE CONFIG_FOLDER... [--brief CONFIG_FOLDER...]

It needs a process without the interpreter. Tensors are on the meta device, so nothing is computed.
"""

import argparse
import json
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from lorakeet.engine.warmup import dummy_batch, dummy_sampling
from lorakeet.kernels.backend import BackendConfig, GraphKey
from lorakeet.kernels.triton.backend import TritonBackend
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import table_for
from lorakeet.kernels.triton.transfer import copy_from_host
from lorakeet.models.layout import Layout
from lorakeet.models.loading import load_decoder
from lorakeet.models.spec import read_spec
from lorakeet.models.weights import RandomWeights

META = torch.device("meta")


class _AbsentGpu:
    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def _cases(spec, num_cache_groups, is_brief):
    def batch(*query_lens, **adapter):
        return dummy_batch(list(query_lens), num_cache_groups, **adapter)

    if is_brief:
        return [(batch(1, 2047), None)]
    cases = [
        (batch(2048, lora_rank=16, has_dora_bias_or_norm=True), None),
        (batch(2), None),
        (batch(1), GraphKey(256, "many", True)),
    ]
    if spec.experts:
        cases.append((batch(1, lora_rank=16), None))
    elif not spec.family.scaled_embedding:
        cases += [(batch(1), GraphKey(32, load, False)) for load in ("base", "few", "many")]
        cases += [(batch(2048, lora_rank=rank), None) for rank in (16, 64, 256)]
    return cases


def _run(gpu, folder, dtype, is_brief):
    layout = Layout(read_spec(folder))
    num_blocks = dict.fromkeys(layout.cache_specs(dtype, 8192), 16)
    config = BackendConfig(
        device=META,
        dtype=dtype,
        cache_specs=tuple(num_blocks),
        max_num_seqs=256,
        max_model_len=8192,
        num_modules=layout.entries,
        pool_bytes=64,
        state_spec=layout.state_spec,
    )
    backend = TritonBackend(config, gpu)
    model = load_decoder(layout, RandomWeights(), 8192, dtype, META)
    caches = model.allocate_caches(num_blocks, 2)
    for batch, graph in _cases(layout.spec, len(num_blocks), is_brief):
        ops = backend.prepare(batch, graph)
        x = model.embedding.new_empty(
            graph.batch_size if graph else len(batch.token_ids), layout.spec.hidden_size
        )
        ops.embed(model.embedding, 0, x)
        model.forward(ops, x, caches)
    words = torch.empty(1, 1 << 18, dtype=torch.int32, device=META)
    backend.sample(x.new_empty(1, 1 << 17), dummy_sampling(), words)
    gpu.launch(copy_from_host, 1, source_ptr=words, target_ptr=words, num_words=1, BLOCK=256)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("architecture", type=int)
    parser.add_argument("dtype")
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--brief", nargs="+", type=Path, default=[], help="for one batch, with no adapter")
    args = parser.parse_args()
    triton.runtime.driver.set_active(_AbsentGpu(args.architecture))
    gpu = Gpu(args.architecture, 132, table_for(args.architecture), compiled=[])
    needs, run = {}, triton.JITFunction.run

    def record(function, *arguments, **options):
        kernel = run(function, *arguments, **options)
        needs[kernel.name] = max(needs.get(kernel.name, 0), kernel.metadata.shared)

    triton.JITFunction.run = record
    for folder in [*args.folders, *args.brief]:
        _run(gpu, folder, getattr(torch, args.dtype), folder in args.brief)
    print(json.dumps(needs))


if __name__ == "__main__":
    main()
