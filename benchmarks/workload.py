"""Random models and adapters of real shapes, and an engine driven with a clock."""

import itertools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from safetensors.torch import save_file

from lorakeet.engine.engine import Engine
from lorakeet.engine.messages import AdapterRef, Event, Failed, Generate, Load, Sampling
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
    },
}
PROMPT_TOKENS = 512

# Measured on an H100 80GB HBM3: a large device-to-device copy, and a large bfloat16 product.
BYTES_PER_SECOND = 3.03e12
FLOPS = 798e12

Adapters = Sequence[AdapterRef | None]
"""Dealt to requests in turn."""
BASE: Adapters = [None]


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def write_model(folder: Path, shape: str, **changes: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
    return folder


def write_adapters(model: Path, ranks: Sequence[int]) -> list[AdapterRef]:
    """Random and nonzero, on every projection. Those that the model's folder has already are kept."""
    parts = Layout(read_spec(model)).parts
    device = "cuda" if torch.cuda.is_available() else "cpu"
    refs = []
    for index, rank in enumerate(ranks):
        folder = model / f"adapter-{index}-rank-{rank}"
        refs.append(AdapterRef(folder.name, str(folder)))
        if folder.exists():
            continue
        folder.mkdir()
        tensors = {}
        for part in parts:
            outputs, inputs = part.shape
            for name, shape, gain in ("A", (rank, inputs), 1), ("B", (outputs, rank), 0.3):
                values = torch.randn(shape, device=device, dtype=torch.bfloat16) * gain * shape[1] ** -0.5
                tensors[f"base_model.model.{part.module}.lora_{name}.weight"] = values.cpu()
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return refs


class Driver:
    """All times are wall clock, with scheduling and sampling included."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.ids = itertools.count()
        self._random = np.random.default_rng(0)

    def step(self) -> list[Event]:
        events = self.engine.step()
        if failures := [event for event in events if type(event) is Failed]:
            raise RuntimeError(failures[0].message)
        return events

    def drain(self) -> None:
        while self.engine.busy:
            self.step()

    def load(self, adapters: Sequence[AdapterRef]) -> float:
        start = time.perf_counter()
        for adapter in adapters:
            self.engine.send(Load(next(self.ids), adapter))
        self.drain()
        return time.perf_counter() - start

    def requests(self, count: int, new_tokens: int, adapters: Adapters) -> list[Generate]:
        prompts = self._random.integers(self.engine.info.vocab_size, size=(count, PROMPT_TOKENS)).tolist()
        return [
            Generate(next(self.ids), prompt, Sampling(max_tokens=new_tokens), adapter)
            for prompt, adapter in zip(prompts, itertools.cycle(adapters))
        ]

    def seconds(self, count: int, new_tokens: int, adapters: Adapters) -> float:
        requests = self.requests(count, new_tokens, adapters)
        start = time.perf_counter()
        for request in requests:
            self.engine.send(request)
        self.drain()
        return time.perf_counter() - start

    def decode_ms(self, batch: int, adapters: Adapters, repeats: int = 1) -> float:
        """The difference between a long and a short run leaves the prefill out."""
        self.seconds(min(batch, 8), 2, adapters)
        return statistics.median(
            (self.seconds(batch, 136, adapters) - self.seconds(batch, 8, adapters)) / 128 * 1e3
            for _ in range(repeats)
        )

    def prefill_ms(self, adapters: Adapters) -> float:
        return statistics.median(self.seconds(16, 1, adapters) for _ in range(3)) * 1e3

    def tokens_per_second(self, adapters: Adapters) -> float:
        return 512 * 128 / self.seconds(512, 128, adapters)
