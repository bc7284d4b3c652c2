"""What one caller's costly input does to another: `python -m benchmarks.isolation`.

The real server and engine run on a CPU, with a real tokenizer and a model so small that a step takes a few
milliseconds. A bystander keeps two streams open, one plain and one under a grammar. For each input this
prints the longest gap between their tokens, or with --memory the peak memory of the server's processes.
Measuring memory pauses those processes, so the two are separate runs.
"""

import argparse
import contextlib
import functools
import http.client
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from transformers import AutoTokenizer

from tests.support import costly, tiny
from tests.support.processes import descendants, engine_of
from tests.support.server import Server

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HEADERS = {"Content-Type": "application/json"}
CONTEXT = 16384


@dataclass(frozen=True)
class Input:
    name: str
    path: str
    body: dict[str, Any]
    copies: int = 1
    leave_after: float | None = None
    """The caller disconnects after this many seconds."""


def inputs(folder: Path) -> list[Input]:
    def constrained(**form: object) -> dict[str, Any]:
        return {"model": "other", "prompt": "Hi", "max_tokens": 2, "structured_outputs": form}

    def chat(model: str, content: str) -> dict[str, Any]:
        return {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}

    def load(name: str) -> dict[str, Any]:
        return {"lora_name": name, "lora_path": str(folder / name)}

    parts = [{"role": "user", "content": [{"type": "text", "text": "word"}] * 2}] * 4096
    full_prompts = {"model": "other", "prompt": [5] * 16_000, "n": 128, "max_tokens": 1}
    return [
        Input("nothing", COMPLETE, {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True}),
        Input("a chain of 1,000 $refs", COMPLETE, constrained(json=costly.ref_chain())),
        Input("multipleOf 2^30", COMPLETE, constrained(json=costly.HUGE_MULTIPLE)),
        Input("nested repeats in a regex", COMPLETE, constrained(regex=costly.NESTED_REPEATS)),
        Input(
            "the same, after a quick first token",
            COMPLETE,
            constrained(regex=f"[xy]{costly.NESTED_REPEATS}") | {"max_tokens": 9},
        ),
        Input(
            "2 schemas of 15,000 properties", COMPLETE, constrained(json=costly.many_properties()), copies=2
        ),
        Input("2 chats whose template loops", CHAT, chat("template", "loop"), copies=2),
        Input("a template that allocates 8 GB", CHAT, chat("template", "allocate")),
        Input("a normalizer that allocates 1 TB", COMPLETE, {"model": "tokenizer", "prompt": "~"}),
        Input("2,000,000 empty lists", COMPLETE, {"prompt": [[]] * 2_000_000}),
        Input("a prompt of 8 MB", COMPLETE, {"prompt": "word " * 1_600_000}),
        Input("40 prompts of 8 MB", COMPLETE, {"prompt": "word " * 1_600_000}, copies=40),
        Input("a prompt of 1,300,000 token ids", COMPLETE, {"prompt": [12345] * 1_300_000}),
        Input("4,096 messages in 8,192 parts", CHAT, {"messages": parts}),
        Input("/tokenize of 2 MB", "/tokenize", {"prompt": "word " * 400_000}),
        Input("/detokenize of 1,300,000 ids", "/detokenize", {"tokens": [12345] * 1_300_000}),
        Input("loading an adapter with an added token", "/v1/load_lora_adapter", load("added")),
        Input("loading an adapter with another vocabulary", "/v1/load_lora_adapter", load("vocabulary")),
        Input("a first schema for that adapter", COMPLETE, constrained(regex="a+") | {"model": "vocabulary"}),
        # These two also fill the engine's steps.
        Input("4,000,000 queued prompt tokens", COMPLETE, full_prompts, copies=2, leave_after=5),
        Input(
            "n 128, logprobs 20, max_tokens 4000",
            COMPLETE,
            {"model": "other", "prompt": "Hi", "n": 128, "logprobs": 20, "max_tokens": 4000},
        ),
    ]


def start_server(tokenizer_name: str, folder: Path) -> Server:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    model = tiny.save_model(folder / "model", vocab_size=len(tokenizer) + 1, max_position_embeddings=CONTEXT)
    tokenizer.save_pretrained(model)
    other = tiny.save_adapter(folder / "other", model)
    costly.with_files(other, folder / "template", {"chat_template.jinja": costly.TEMPLATE})
    costly.with_files(other, folder / "tokenizer", {"tokenizer.json": costly.exploding_tokenizer(model)})
    changed = json.loads((model / "tokenizer.json").read_text())
    vocabulary = changed["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    costly.with_files(other, folder / "vocabulary", {"tokenizer.json": changed})
    tokenizer.add_tokens(["<|added|>"])
    tokenizer.save_pretrained(costly.with_files(other, folder / "added", {}))
    modules = [f"{name}={folder / name}" for name in ("other", "template", "tokenizer")]
    flags = ["--allow-runtime-adapters", "--kv-cache-memory-bytes=64Mi", "--lora-modules", *modules]
    return Server(model, *flags, folder=folder)


def post(address: str, path: str, data: bytes, timeout: float | None = None) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(address, timeout=timeout)
    connection.request("POST", path, data, HEADERS)
    return connection


def send(address: str, costly_input: Input, data: bytes) -> str:
    try:
        with contextlib.closing(
            post(address, costly_input.path, data, costly_input.leave_after)
        ) as connection:
            response = connection.getresponse()
            response.read()
            return str(response.status)
    except TimeoutError:
        return "left"


@contextlib.contextmanager
def highest(sample: Callable[[], float]) -> Iterator[list[float]]:
    """Samples on a thread while the block runs. The list then holds the highest value."""
    result, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.is_set():
            result[0] = max(result[0], sample())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            yield result
        finally:
            done.set()
        watching.result()


@contextlib.contextmanager
def longest_gap(address: str, extra: dict[str, Any]) -> Iterator[list[float]]:
    """With logprobs, every token is an event, even one that adds no text."""
    body = {"prompt": "Go on", "max_tokens": CONTEXT - 8, "stream": True, "logprobs": 0} | extra
    with contextlib.closing(post(address, COMPLETE, json.dumps(body).encode())) as connection:
        response = connection.getresponse()

        def gap() -> float:
            started = time.perf_counter()
            if not response.read1():
                raise SystemExit("the bystander's stream has ended")
            return time.perf_counter() - started

        with highest(gap) as result:
            yield result


@contextlib.contextmanager
def slowest_health_check(address: str) -> Iterator[list[float]]:
    """This shows whether a gap came from the front end's event loop, or from the engine."""
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:

        def check() -> float:
            time.sleep(0.005)
            started = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            return time.perf_counter() - started

        with highest(check) as result:
            yield result


def memory_mib(pids: Callable[[], list[int]]) -> float:
    """Proportional set size, which counts a page that processes share once."""
    time.sleep(0.02)
    total = 0
    for pid in pids():
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory", action="store_true", help="measure memory instead of gaps")
    parser.add_argument("--only", default="", help="run the inputs whose names hold this text")
    parser.add_argument("--together", action="store_true", help="send all the inputs at once")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, start_server(args.tokenizer, Path(name)) as server:
        address, front_end, engine = urlsplit(server.url).netloc, server.process.pid, engine_of(server)
        bystanders: dict[str, dict[str, Any]] = {
            "plain": {"ignore_eos": True},
            "grammar": {"structured_outputs": {"regex": "[a-z ]{1000000}"}},
        }
        groups: dict[str, Callable[[], list[int]]] = {
            "all": lambda: [front_end, *descendants(front_end)],
            "front end": lambda: [front_end],
            "engine": lambda: [engine],
            "grammar workers": lambda: descendants(engine),
            "text workers": lambda: list({*descendants(front_end)} - {engine, *descendants(engine)}),
        }
        chosen = [each for each in inputs(Path(name)) if args.only in each.name]
        for batch in [chosen] if args.together else [[each] for each in chosen]:
            bodies = [(each, json.dumps(each.body, separators=(",", ":")).encode()) for each in batch]
            sent = [(each, data) for each, data in bodies for _ in range(each.copies)]
            with contextlib.ExitStack() as stack:
                results = {key: stack.enter_context(longest_gap(address, e)) for key, e in bystanders.items()}
                results["/health"] = stack.enter_context(slowest_health_check(address))
                if args.memory:
                    results = {
                        key: stack.enter_context(highest(functools.partial(memory_mib, pids)))
                        for key, pids in groups.items()
                    }
                started, pool = time.perf_counter(), stack.enter_context(ThreadPoolExecutor(len(sent)))
                calls = [pool.submit(send, address, each, data) for each, data in sent]
                statuses = sorted({call.result() for call in calls})
                seconds = time.perf_counter() - started
                time.sleep(0.2)  # Freeing a request's objects can pause streams too.
            scale, unit = (1, "MiB") if args.memory else (1000, "ms")
            figures = ", ".join(f"{key} {value * scale:.0f} {unit}" for key, (value,) in results.items())
            label = "all together" if args.together else batch[0].name
            print(f"{label}: {' and '.join(statuses)} in {seconds:.1f} s; {figures}", flush=True)


if __name__ == "__main__":
    main()
