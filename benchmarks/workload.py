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
from msgspec import structs
from safetensors.torch import save_file

from lorakeet.engine.engine import Engine
from lorakeet.engine.messages import AdapterRef, Drop, Event, Failed, Generate, Load, SamplingParams, Token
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
    "qwen2.5-7b": {
        "model_type": "qwen2",
        "num_hidden_layers": 28,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
    "phi-3-mini": {"model_type": "phi3", "sliding_window": 2047},
    "mistral-nemo": {
        "model_type": "mistral",
        "num_hidden_layers": 40,
        "hidden_size": 5120,
        "head_dim": 128,
        "vocab_size": 131072,
        "sliding_window": None,
    },
    "gemma-2b": {
        "model_type": "gemma",
        "num_hidden_layers": 18,
        "hidden_size": 2048,
        "intermediate_size": 16384,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "num_attention_heads": 16,
        "num_experts_per_tok": 6,
        "first_k_dense_replace": 1,
        "q_lora_rank": None,
        "max_position_embeddings": 163840,
    },
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"},
    "gemma-4-31b": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 60,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
"""A field that is left out has transformers' default for the family, which is that model's."""
PROMPT_TOKENS = 512

Adapters = Sequence[AdapterRef | None]
"""Dealt to requests in turn."""
BASE: Adapters = [None]

GREEDY = SamplingParams()
SAMPLED = SamplingParams(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)
"""The defaults that Qwen 2.5 ships in its generation_config.json."""


def write_model(folder: Path, shape: str, **changes: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
    return folder


def write_adapters(
    model: Path, ranks: Sequence[int], *, dora: bool = False, experts: bool = False, float32: bool = False
) -> list[AdapterRef]:
    """Random and nonzero, on every projection; on routers and routed experts only if asked."""
    shapes = Layout(read_spec(model)).shapes
    device = "cuda" if torch.cuda.is_available() else "cpu"
    refs = []
    for index, rank in enumerate(ranks):
        folder = (
            model / f"adapter-{index}-rank-{rank}{'-dora' * dora}{'-experts' * experts}{'-float32' * float32}"
        )
        refs.append(AdapterRef(folder.name, str(folder)))
        if folder.exists():
            continue
        folder.mkdir()
        sizes: dict[str, tuple[int, int]] = {}
        for module, (outputs, inputs) in shapes.items():
            if experts or not (
                ".experts." in module or module.endswith((".gate", ".router", "_expert_gate"))
            ):
                sizes |= {
                    f"{module}.lora_A.weight": (rank, inputs),
                    f"{module}.lora_B.weight": (outputs, rank),
                }
        counts = [rows * columns for rows, columns in sizes.values()]
        dtype = torch.float32 if float32 else torch.bfloat16
        values = (torch.randn(sum(counts), device=device, dtype=dtype) * 0.02).cpu().split(counts)
        tensors = {name: own.view(size) for (name, size), own in zip(sizes.items(), values, strict=True)}
        if dora:
            tensors |= {
                f"{module}.lora_magnitude_vector": torch.ones(shape[0]) for module, shape in shapes.items()
            }
        save_file(
            {f"base_model.model.{name}": own for name, own in tensors.items()},
            folder / "adapter_model.safetensors",
        )
        targets = sorted({name.split(".")[-3] for name in sizes})
        config = {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": rank,
            "use_dora": dora,
            "target_modules": targets,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return refs


def copies(adapters: Sequence[AdapterRef], count: int, name: str = "copy") -> list[AdapterRef]:
    """To the engine each is another adapter, with memory of its own. They spare the disk."""
    return [
        AdapterRef(f"{name}-{n}-of-{ref.revision}", ref.folder)
        for n, ref in zip(range(count), itertools.cycle(adapters))
    ]


class Driver:
    """All times are wall clock, with scheduling and sampling included."""

    def __init__(self, engine: Engine, prompt_tokens: int = PROMPT_TOKENS) -> None:
        self.engine, self.prompt_tokens = engine, prompt_tokens
        self.events: list[Event] = []
        """All but the tokens."""
        self.ids = itertools.count()
        self._random = np.random.default_rng(0)

    def step(self) -> list[Event]:
        events = self.engine.step()
        for event in events:
            if type(event) is Failed:
                raise RuntimeError(event.message)
            if type(event) is not Token:
                self.events.append(event)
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

    def load_ms(self, adapters: Sequence[AdapterRef]) -> float:
        """The median, of one at a time."""
        return statistics.median(self.load([adapter]) for adapter in adapters) * 1e3

    def drop(self, adapters: Sequence[AdapterRef]) -> None:
        for adapter in adapters:
            self.engine.send(Drop(adapter.revision))
        self.drain()

    def requests(
        self, count: int, new_tokens: int, adapters: Adapters, sampling: SamplingParams = GREEDY
    ) -> list[Generate]:
        prompts = self._random.integers(
            self.engine.info.vocab_size, size=(count, self.prompt_tokens)
        ).tolist()
        return [
            Generate(next(self.ids), prompt, structs.replace(sampling, max_tokens=new_tokens), adapter)
            for prompt, adapter in zip(prompts, itertools.cycle(adapters))
        ]

    def run(self, requests: Sequence[Generate]) -> float:
        """Sends them all at once, and returns the seconds until the last has finished."""
        start = time.perf_counter()
        for request in requests:
            self.engine.send(request)
        self.drain()
        return time.perf_counter() - start

    def seconds(
        self, count: int, new_tokens: int, adapters: Adapters, sampling: SamplingParams = GREEDY
    ) -> float:
        return self.run(self.requests(count, new_tokens, adapters, sampling))

    def decode_ms(
        self, batch: int, adapters: Adapters, repeats: int = 1, sampling: SamplingParams = GREEDY
    ) -> float:
        """The difference between a long and a short run leaves the prefill out."""
        self.seconds(batch, 4, adapters, sampling)
        return statistics.median(
            (self.seconds(batch, 136, adapters, sampling) - self.seconds(batch, 8, adapters, sampling))
            / 128
            * 1e3
            for _ in range(repeats)
        )

    def prefill_ms(self, adapters: Adapters) -> float:
        return statistics.median(self.seconds(16, 1, adapters) for _ in range(3)) * 1e3

    def tokens_per_second(self, adapters: Adapters, count: int = 512) -> float:
        return count * 128 / self.seconds(count, 128, adapters)
