"""Every kernel compiles for GPUs that are not here, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from lorakeet.kernels import triton as kernels

ONLY_WHERE_TUNED = {"matmul_kernel", "matmul_fused_lora_kernel", "attention_prefill_hopper"}
OLDEST_TRITON = "3.6.0"


def launched():
    sources = "".join(file.read_text() for file in Path(kernels.__file__).parent.rglob("*.py"))
    return set(re.findall(r"\.launch\(\s*(\w+)", sources))


def python(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_kernel_compiles_with_the_oldest_triton_that_we_allow():
    folder = Path(__file__).parents[2] / ".tools" / f"triton-{OLDEST_TRITON}"
    if not folder.exists():
        python("-m", "pip", "install", "--no-deps", "--target", folder, f"triton=={OLDEST_TRITON}")
    path = {"PYTHONPATH": str(folder)}
    assert python("-c", "import triton; print(triton.__version__)", **path).strip() == OLDEST_TRITON
    assert set(json.loads(python("-m", "tests.support.compiling", "90", **path))["90"]) == launched()


def test_every_kernel_compiles_for_each_gpu_and_fits_its_shared_memory():
    needs = json.loads(python("-m", "tests.support.compiling"))
    assert set(needs) == {"75", "80", "86", "89", "90", "100", "120"}
    for gpu, sizes in needs.items():
        missing = launched() - set(sizes) - ({"input_to_fp8"} if int(gpu) < 89 else set())
        assert missing <= (set() if gpu == "90" else ONLY_WHERE_TUNED)
        assert sizes["attention_prefill"] > 0
