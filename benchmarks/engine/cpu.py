"""SmolLM2-135M on the CPU: 16 requests over 8 adapters, beside transformers with PEFT."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.engine.session import Session
from benchmarks.workload import Driver, write_adapters
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.engine import Engine

REQUESTS, PROMPT, NEW = 16, 32, 64


def run(session: Session) -> None:
    source = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    )
    (folder := session.folder / "smol").mkdir()
    (folder / "config.json").symlink_to(source / "config.json")
    adapters = write_adapters(folder, [16] * 8)
    driver = Driver(Engine(EngineConfig(model=str(source), device="cpu", prefix_cache=False)), PROMPT)
    driver.load(adapters)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    peft: Any = PeftModel.from_pretrained(base, adapters[0].folder, adapters[0].revision)
    for adapter in adapters[1:]:
        peft.load_adapter(adapter.folder, adapter.revision)
    names = [adapters[n % len(adapters)].revision for n in range(REQUESTS)]
    prompts = torch.randint(driver.engine.info.vocab_size, (REQUESTS, PROMPT))

    def generate(rows: torch.Tensor, new: int, **options: object) -> None:
        peft.generate(
            rows, attention_mask=torch.ones_like(rows), min_new_tokens=new, max_new_tokens=new, **options
        )

    def in_turn(new: int) -> None:
        for name, prompt in zip(names, prompts, strict=True):
            peft.set_adapter(name)
            generate(prompt[None], new)

    ways: dict[str, Callable[[int], object]] = {
        "Lorakeet": lambda new: driver.seconds(REQUESTS, new, adapters),
        "PEFT, one mixed batch": lambda new: generate(prompts, new, adapter_names=names),
        "PEFT, in turn": in_turn,
    }
    row = session.table(
        f"CPU, {torch.get_num_threads()} threads", "server", "output tokens/s", "Lorakeet is faster by"
    )
    rates = []
    for name, serve in ways.items():
        serve(1)
        start = time.perf_counter()
        serve(NEW)
        rates.append(REQUESTS * NEW / (time.perf_counter() - start))
        row(name, rates[-1], f"{rates[0] / rates[-1]:.1f} times" if rates[1:] else "")
    driver.engine.close()
