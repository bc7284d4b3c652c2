"""What each quantized mode does to the perplexity of SmolLM2-135M-Instruct and of its two example adapters.

    python examples/train_adapters.py adapters
    python -m benchmarks.perplexity adapters

It runs on the CPU in float32, so the quantization is all that differs from the first row.
"""

import argparse
import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoTokenizer

from lorakeet.kernels.pytorch.matmul import matmul
from lorakeet.kernels.quantized import FP8_MAX, Fp8Weight, Weight, to_fp8
from tests.support import checkpoints
from tests.support.engine import generate, request, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = ("pirate", "json")
WINDOW = 512
CHECKPOINTS = {
    "FP8 by tensor": checkpoints.FORMATS["fp8 tensor"],
    "FP8 in 128 x 128 blocks": checkpoints.FORMATS["fp8 block"],
    "INT4, groups of 32, symmetric": checkpoints.FORMATS["compressed int4"],
    "INT4, groups of 64, with zero points": checkpoints.FORMATS["compressed int4 with zeros"],
    "NF4, double quantization": checkpoints.FORMATS["nf4 nested"],
}
"""They round to nearest, with no calibration."""
FP8_ACTIVATIONS = "FP8 activations, simulated"


def matmul_with_fp8_activations(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """As a GPU with FP8 arithmetic rounds them, for weights that have one scale for each output."""
    if isinstance(weight, Fp8Weight):
        scales = x.abs().amax(1, keepdim=True) / FP8_MAX
        x = to_fp8(x / scales).float() * scales
    return matmul(x, weight, bias)


def modes(model: Path) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    yield "Unquantized", model, {}
    yield "`--quantization fp8`", model, {"quantization": "fp8"}
    yield f"`--quantization fp8`, {FP8_ACTIVATIONS}", model, {"quantization": "fp8"}
    yield "`--kv-cache-dtype fp8`", model, {"kv_cache_dtype": "fp8"}
    yield "Both flags", model, {"quantization": "fp8", "kv_cache_dtype": "fp8"}
    weights = {name: tensor.float() for name, tensor in load_file(model / "model.safetensors").items()}
    for name, form in CHECKPOINTS.items():
        with TemporaryDirectory() as folder:
            original = checkpoints.save(Path(folder, "original"), model, weights)
            yield name, checkpoints.save_quantized(folder, original, form)[0], {}


def main() -> None:
    parser = argparse.ArgumentParser(description="Perplexity in each quantized mode.")
    parser.add_argument("adapters", type=Path, help="the folder that examples/train_adapters.py wrote")
    parser.add_argument("--text", type=Path, help="default: the language reference that Python's help() has")
    parser.add_argument("--windows", type=int, default=4, help=f"of {WINDOW} tokens, spread over the text")
    args = parser.parse_args()
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(model).encode(text, verbose=False)
    if (step := len(tokens) // args.windows) < WINDOW:
        parser.error(f"the text has {len(tokens)} tokens, too few for {args.windows} windows")
    windows = [tokens[index * step :][:WINDOW] for index in range(args.windows)]
    adapters = [None, *(args.adapters / name for name in ADAPTERS)]
    memory = {"kv_cache_bytes": 256 << 20, "adapter_device_bytes": 64 << 20, "max_model_len": 2 * WINDOW}

    print(f"| mode | base | {' | '.join(ADAPTERS)} | mean change of a log-probability |")
    print("|---" * (len(adapters) + 2) + "|")
    unquantized = None
    for name, folder, settings in modes(model):
        rounding = patch("lorakeet.kernels.pytorch.ops.matmul", matmul_with_fp8_activations)
        requests = [
            request(one, each, max_tokens=1, prompt_logprobs=0) for each in adapters for one in windows
        ]
        with (
            rounding if FP8_ACTIVATIONS in name else nullcontext(),
            running(folder, **memory, **settings) as engine,
        ):
            answers = generate(engine, requests)
        scores = [score.chosen for answer in answers for score in answer.started.prompt_logprobs]
        logprobs = torch.tensor(scores).view(len(adapters), -1)
        unquantized = logprobs if unquantized is None else unquantized
        cells = " | ".join(f"{math.exp(-row.mean()):.2f}" for row in logprobs)
        print(f"| {name} | {cells} | {(logprobs - unquantized).abs().mean():.3f} |", flush=True)


if __name__ == "__main__":
    main()
