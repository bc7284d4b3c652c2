"""The HTTP front end at a GPU's pace, with no GPU: `python -m benchmarks.frontend`.

The real server, with a real tokenizer, runs over an engine that emits 256 tokens every 14 ms, and takes
20 microseconds more for each token of a prompt. `lorakeet bench` drives it from another process.
Then each API's CPU time for a token is compared with a chat's; `--only-apis` does that alone.
"""

import argparse
import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.frontend.apis import APIS, compare
from benchmarks.frontend.paced_engine import PROMPT_TOKEN_SECONDS, STEP_SECONDS
from tests.support.processes import command_line, cpu_seconds, descendants

STREAMS = 256
ADAPTERS = 2000
BUSY_ADAPTERS = [f"tenant-{number}" for number in range(32)]
JSON = {"Content-Type": "application/json"}


@contextlib.contextmanager
def serving(model: str, folder: Path) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = [f"--model={model}", f"--port={port}", "--load-format=dummy", "--allow-runtime-adapters"]
    flags += [f"--cache-dir={folder / 'cache'}", "--log-level=warning"]
    server = subprocess.Popen(
        [sys.executable, "-m", "benchmarks.frontend.paced_server", *flags],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
    )
    try:
        while server.poll() is None:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield port, server.pid
    finally:
        server.terminate()
        server.wait()


def call(connection: http.client.HTTPConnection, path: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body)
    connection.request("POST" if data else "GET", path, data, JSON)
    response = connection.getresponse()
    answer = response.read()
    if response.status != 200:
        raise SystemExit(f"{path}: {response.status} {answer!r}")
    return answer


def load_adapters(connection: http.client.HTTPConnection, folder: Path, count: int) -> None:
    """The paced engine reads no weights, so any bytes will do that differ from one adapter to the next."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text("{}")
    for number in range(count):
        (folder / "adapter_model.safetensors").write_text(str(number))
        call(connection, "/v1/load_lora_adapter", {"lora_name": f"tenant-{number}", "lora_path": str(folder)})


def server_cpu_seconds(pid: int) -> float:
    """Of the front end and its text workers."""
    workers = [each for each in descendants(pid) if b"paced_engine" not in command_line(each)]
    return float(sum(map(cpu_seconds, [pid, *workers])))


def bench(port: int, *flags: object) -> list[str]:
    lorakeet = str(Path(sys.executable).with_name("lorakeet"))
    return [lorakeet, "bench", f"127.0.0.1:{port}", f"--concurrency={STREAMS}", *map(str, flags)]


def streaming(port: int, server: int, endpoint: str, words: int, output: Path) -> None:
    flags = ["--prompts=text", "--prompt-tokens", words, "--requests", 6 * STREAMS, "--output", output]
    flags += ["--adapters", *BUSY_ADAPTERS]
    before, client_before = server_cpu_seconds(server), sum(os.times()[2:4])
    subprocess.run(bench(port, "--endpoint", endpoint, *flags), check=True, stdout=subprocess.DEVNULL)
    used, client_used = server_cpu_seconds(server) - before, sum(os.times()[2:4]) - client_before
    figures = json.loads(output.read_text())["all"]
    rate, tokens = figures["output_tokens_per_second"], figures["output_tokens"]
    ideal = tokens / (tokens * STEP_SECONDS / STREAMS + figures["prompt_tokens"] * PROMPT_TOKEN_SECONDS)
    print(
        f"{endpoint}, prompts of {words} words: {rate:,.0f} tokens/s, {rate / ideal:.1%} of {ideal:,.0f}; "
        f"median ITL {figures['itl_ms']['median']:.1f} ms; CPU for each token: "
        f"server {used / tokens * 1e6:.0f} us, client {client_used / tokens * 1e6:.0f} us"
    )


def scrapes(connection: http.client.HTTPConnection) -> None:
    """Each scrape follows a request, so that the histograms must be written again."""
    times = []
    for _ in range(200):
        call(connection, "/v1/completions", {"model": "tenant-0", "prompt": "Hello", "max_tokens": 3})
        start = time.perf_counter()
        text = call(connection, "/metrics")
        times.append(1000 * (time.perf_counter() - start))
    print(
        f"/metrics with {ADAPTERS:,} adapters, all used: median {statistics.median(times):.1f} ms, "
        f"p99 {statistics.quantiles(times, n=100)[-1]:.1f} ms, {len(text) / 1000:.0f} kB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--only-apis", nargs="*", choices=APIS, metavar="API", help=f"of {', '.join(APIS)}")
    parser.add_argument("--streams", type=int, default=64, help="when APIs are compared")
    parser.add_argument("--rounds", type=int, default=7, help="for each API")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, serving(args.model, Path(name)) as (port, server):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        is_full_run = args.only_apis is None
        load_adapters(connection, Path(name) / "adapter", ADAPTERS if is_full_run else len(BUSY_ADAPTERS))
        if is_full_run:
            each_once = bench(port, "--requests", ADAPTERS, "--prompt-tokens=8", "--output-tokens=2")
            subprocess.run(each_once, check=True, stdout=subprocess.DEVNULL)
            scrapes(connection)
            for endpoint, words in (("completions", 512), ("chat", 512), ("completions", 8)):
                streaming(port, server, endpoint, words, Path(name) / "figures.json")
        compare(
            port,
            lambda: server_cpu_seconds(server),
            apis=args.only_apis or list(APIS),
            streams=args.streams,
            rounds=args.rounds,
            adapters=BUSY_ADAPTERS,
        )


if __name__ == "__main__":
    main()
