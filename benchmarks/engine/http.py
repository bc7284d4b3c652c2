"""The throughput workload over HTTP, streamed and detokenized, beside the engine alone."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.engine.session import Session
from benchmarks.workload import BASE, SHAPES, write_adapters
from tests.support.server import LORAKEET, Server
from tests.support.tiny import byte_tokenizer

VOCABULARY = SHAPES["llama-8b"]["vocab_size"]


def run(session: Session) -> None:
    driver, adapters = session.driver(), session.adapters(32)
    driver.load(adapters)
    alone = [driver.tokens_per_second(BASE), driver.tokens_per_second(adapters)]
    session.stop()
    byte_tokenizer(VOCABULARY).save_pretrained(session.model)
    names = [f"adapter-{number}" for number in range(32)]
    folders = [adapter.folder for adapter in write_adapters(session.model, [16] * len(names))]
    flags = ["--load-format=dummy", "--no-enable-prefix-caching", "--device=auto"]
    flags += ["--lora-modules", *map("{}={}".format, names, folders)]
    row = session.table("256 streaming clients", "adapters", "output tokens/s", "engine alone", "share")
    with Server(session.model, *flags, folder=session.folder, env={"LORAKEET_THREADS": ""}) as server:
        for chosen, own in zip(([], names), alone, strict=True):
            rate = _bench(server.url, chosen, session.folder / "bench.json")
            row(len(chosen), rate, own, f"{rate / own:.0%}")


def _bench(url: str, adapters: list[str], output: Path) -> float:
    sizes = {"requests": 512, "concurrency": 256, "prompt-tokens": 512, "output-tokens": 128, "warmup": 32}
    flags = [
        f"--{flag}={value}" for flag, value in (sizes | {"vocab-size": VOCABULARY, "output": output}).items()
    ]
    command = [LORAKEET, "bench", url, *flags, "--adapters", *adapters]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return float(json.loads(output.read_bytes())["all"]["output_tokens_per_second"])
