"""The throughput workload over HTTP, streamed and detokenized, beside the engine alone."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.engine.session import Session
from benchmarks.workload import BASE, SHAPES, write_adapters

LORAKEET = str(Path(sys.executable).with_name("lorakeet"))
VOCABULARY = SHAPES["llama-8b"]["vocab_size"]


def run(session: Session) -> None:
    driver, adapters = session.driver(), session.adapters(32)
    driver.load(adapters)
    alone = [driver.tokens_per_second(BASE), driver.tokens_per_second(adapters)]
    session.stop()
    _write_tokenizer(session.model)
    names = [f"adapter-{number}" for number in range(32)]
    folders = [adapter.folder for adapter in write_adapters(session.model, [16] * len(names))]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve = [LORAKEET, "serve", str(session.model), "--load-format", "dummy", "--no-enable-prefix-caching"]
    serve += ["--port", str(port), "--cache-dir", str(session.folder / "cache"), "--log-level", "warning"]
    row = session.table("256 streaming clients", "adapters", "output tokens/s", "engine alone", "share")
    with subprocess.Popen([*serve, "--lora-modules", *map("{}={}".format, names, folders)]) as server:
        try:
            _wait_for(port, server)
            for chosen, own in zip(([], names), alone, strict=True):
                rate = _bench(port, chosen, session.folder / "bench.json")
                row(len(chosen), rate, own, f"{rate / own:.0%}")
        finally:
            server.terminate()


def _write_tokenizer(folder: Path) -> None:
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{index}" for index in range(VOCABULARY - len(tokens))]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def _wait_for(port: int, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise SystemExit("the server has ended")


def _bench(port: int, adapters: list[str], output: Path) -> float:
    sizes = {"requests": 512, "concurrency": 256, "prompt-tokens": 512, "output-tokens": 128, "warmup": 32}
    flags = [
        f"--{flag}={value}" for flag, value in (sizes | {"vocab-size": VOCABULARY, "output": output}).items()
    ]
    command = [LORAKEET, "bench", f"127.0.0.1:{port}", *flags, "--adapters", *adapters]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return float(json.loads(output.read_bytes())["all"]["output_tokens_per_second"])
