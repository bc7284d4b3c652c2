"""Every kernel compiles for GPUs that are not here, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.workload import write_model
from lorakeet.kernels import triton as kernels
from lorakeet.kernels.triton.launch_config import table_for

# The most that a block can have, from the table of compute capabilities in NVIDIA's CUDA programming guide.
GPUS = {90: ("bfloat16", 227), 75: ("float16", 64), 86: ("bfloat16", 99)}
# Shared memory is laid out before these stages, which take much of the time.
QUICK = {"DISABLE_LLVM_OPT": "1", "DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
ONLY_WHERE_TUNED = {
    "matmul_kernel",
    "matmul_fused_lora_kernel",
    "attention_prefill_hopper",
}
SHAPES = ["llama-8b", "deepseek-v2-lite"]
# These have the same matmuls and LoRA as those, so one batch compiles all that is their own.
BRIEF = {
    "phi-3-mini": {},
    "gemma-2b": {},
    "qwen3.5-35b-a3b": {"layer_types": ["linear_attention", "full_attention"]},
    "gemma-4-31b": {"layer_types": ["full_attention"] * 2, "hidden_size_per_layer_input": 256}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss-20b": {"layer_types": ["sliding_attention"] * 2},
    "llama-8b": {"model_type": "olmo3", "layer_types": ["full_attention"] * 2},
}


def launched():
    sources = "".join(file.read_text() for file in Path(kernels.__file__).parent.rglob("*.py"))
    return set(re.findall(r"\.launch\(\s*(\w+)", sources))


@pytest.fixture(scope="module")
def compilations(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    models = [write_model(folder / shape, shape, num_hidden_layers=2) for shape in SHAPES]
    brief = {
        shape: write_model(folder / f"brief-{shape}", shape, num_hidden_layers=2, **changes)
        for shape, changes in BRIEF.items()
    }
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    def compile_for(gpu):
        command = [sys.executable, "-m", "tests.support.compiling", str(gpu)]
        if gpu == 80:
            command += ["bfloat16", "--brief", models[0]]
        else:
            # Sinks and expert biases take no shared memory, so gpt-oss is compiled for one GPU.
            shapes = [shape for shape in BRIEF if gpu == 90 or shape != "gpt-oss-20b"]
            command += [GPUS[gpu][0], *models, "--brief", *(brief[shape] for shape in shapes)]
        return subprocess.run(command, env=environment | QUICK, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor(2) as pool:
        yield {gpu: pool.submit(compile_for, gpu) for gpu in [*GPUS, 80]}


@pytest.mark.parametrize("gpu", GPUS)
def test_every_kernel_compiles_and_fits_the_gpus_shared_memory(compilations, gpu):
    done = compilations[gpu].result()
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout)
    assert launched() - set(needs) <= (set() if gpu == 90 else ONLY_WHERE_TUNED)
    assert {name: size for name, size in needs.items() if size > GPUS[gpu][1] << 10} == {}


def test_sm80_which_has_more_shared_memory_compiles_with_the_configs_of_sm86(compilations):
    assert table_for(80) == table_for(86)
    done = compilations[80].result()
    assert done.returncode == 0, done.stderr
