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
IN_TURN = 4
"""One after another, each request takes the same time, so a few give the rate."""
PREFILL = 512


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
        for name, prompt in zip(names[:IN_TURN], prompts[:IN_TURN], strict=True):
            peft.set_adapter(name)
            generate(prompt[None], new)

    ways: dict[str, tuple[int, Callable[[int], object]]] = {
        "Lorakeet": (REQUESTS, lambda new: driver.seconds(REQUESTS, new, adapters)),
        "PEFT, one mixed batch": (REQUESTS, lambda new: generate(prompts, new, adapter_names=names)),
        "PEFT, in turn": (IN_TURN, in_turn),
    }
    row = session.table(
        f"CPU, {torch.get_num_threads()} threads", "server", "output tokens/s", "Lorakeet is faster by"
    )
    rates = []
    for name, (num_requests, serve) in ways.items():
        serve(1)
        start = time.perf_counter()
        serve(NEW)
        rates.append(num_requests * NEW / (time.perf_counter() - start))
        row(name, rates[-1], f"{rates[0] / rates[-1]:.1f} times" if rates[1:] else "")
    driver.prompt_tokens = PREFILL
    seconds = min(driver.seconds(1, 1, adapters) for _ in range(3))
    session.table("CPU prefill", "prompt tokens", "ms")(str(PREFILL), seconds * 1e3)
    driver.engine.close()
