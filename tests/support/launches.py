"""Lists the kernel variants that models launch on a GPU that is not here.

It needs a process without the interpreter. Tensors are on the meta device, so nothing is computed.
"""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.workload import write_model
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


class Step(NamedTuple):
    query_lens: tuple[int, ...]
    graph: GraphKey | None = None
    lora_rank: int = 0
    has_dora_bias_or_norm: bool = False


MIXED = [Step((1, 2047))]
COMMON = [
    Step((2048,), lora_rank=16, has_dora_bias_or_norm=True),
    Step((2,)),
    Step((1,), GraphKey(256, "many", True)),
]
DENSE = [
    *COMMON,
    *(Step((1,), GraphKey(32, load, False)) for load in ("base", "few", "many")),
    *(Step((2048,), lora_rank=rank) for rank in (16, 64, 256)),
]
GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
QUANTIZED = [
    *(Step((1,), GraphKey(size, "many", False)) for size in (32, 64, 256)),
    Step((2,)),
    Step((2048,)),
]
FP8 = {"quantization_config": {"quant_method": "fp8"}}
FP8_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": True}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FP8_CACHE = {"fp8_cache": True}
SLIDING = {"layer_types": ["sliding_attention"] * 2}
FULL_ATTENTION = {"layer_types": ["full_attention"] * 2}

# Each is a shape, changes to its config, and steps. After the first two, matmuls and LoRA are the same again,
# so one step launches all that is a model's own.
MODELS = [
    ("llama-8b", {}, DENSE),
    ("deepseek-v2-lite", {}, [*COMMON, Step((1,), lora_rank=16)]),
    ("phi-3-mini", {}, MIXED),
    ("gemma-2b", {}, MIXED),
    ("qwen3.5-35b-a3b", {"layer_types": ["linear_attention", "full_attention"]}, MIXED),
    ("gemma-4-31b", FULL_ATTENTION | GEMMA_4_EXPERTS | {"hidden_size_per_layer_input": 256}, MIXED),
    ("gpt-oss-20b", SLIDING, MIXED),
    ("llama-8b", FULL_ATTENTION | {"model_type": "olmo3"}, MIXED),
    ("llama-8b", FP8 | FP8_CACHE, QUANTIZED),
    ("llama-8b", {"quantization_config": GPTQ}, QUANTIZED),
    ("llama-8b", {"quantization_config": NF4}, [Step((2,))]),
    ("qwen3-30b-a3b", FP8_BLOCKS, [Step((1,)), Step((2048,))]),
    (
        "gpt-oss-20b",
        SLIDING | {"quantization_config": {"quant_method": "mxfp4"}},
        [Step((1,)), Step((2048,))],
    ),
]


class Variant(NamedTuple):
    """The arguments of `triton.compile`."""

    source: triton.compiler.ASTSource
    target: GPUTarget
    options: dict


class AbsentGpu:
    """A Triton driver."""

    def __init__(self, architecture):
        self._architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self._architecture, 32)

    def get_current_device(self):
        return self._architecture  # Triton keeps a target and kernels for each device.

    def get_current_stream(self, device):
        return 0


@functools.cache
def _load(index, dtype):
    shape, changes, _ = MODELS[index]
    with tempfile.TemporaryDirectory() as folder:
        spec = read_spec(write_model(Path(folder, shape), shape, num_hidden_layers=2, **changes))
    layout = Layout(spec, fp8_cache="fp8_cache" in changes)
    return layout, load_decoder(layout, RandomWeights(), 8192, dtype, META)


def _run(gpu, layout, model, steps, dtype):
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
    caches = model.allocate_caches(num_blocks, 2)
    for query_lens, graph, lora_rank, has_vectors in steps:
        batch = dummy_batch(
            list(query_lens), len(num_blocks), lora_rank=lora_rank, has_dora_bias_or_norm=has_vectors
        )
        ops = backend.prepare(batch, graph)
        x = model.embedding.new_empty(graph.batch_size if graph else sum(query_lens), layout.spec.hidden_size)
        ops.embed(model.embedding, 0, x)
        model.forward(ops, x, caches)
    words = torch.empty(1, 1 << 18, dtype=torch.int32, device=META)
    backend.sample(x.new_empty(1, 1 << 17), dummy_sampling(), words)
    gpu.launch(copy_from_host, 1, source_ptr=words, target_ptr=words, num_words=1, BLOCK=256)


def list_variants(architecture):
    """In the order of their first launch. Call it once for an architecture: Triton remembers what it saw."""
    variants = []

    def record(source, target, options):
        variants.append(Variant(source, target, options))
        return variants[-1]

    triton.runtime.driver.set_active(AbsentGpu(architecture))
    gpu = Gpu(architecture, 132, table_for(architecture), compiled=[])
    dtype = torch.bfloat16 if architecture >= 80 else torch.float16
    # Without torch's FP8 matmul, our own takes its place.
    no_library = mock.patch("lorakeet.kernels.triton.quantized.library.has_scaled_mm", return_value=False)
    with mock.patch("triton.compiler.compile", record), no_library:
        for index, (_, _, steps) in enumerate(MODELS):
            _run(gpu, *_load(index, dtype), steps, dtype)
    return variants
