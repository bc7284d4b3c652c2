"""Fixed batches of equal prompts, for the shape of Llama 3.1 8B."""

import statistics

from benchmarks.engine import floors
from benchmarks.engine.session import Session
from benchmarks.workload import BASE, Adapters, Driver
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

# vLLM 0.26.0 on the same model of GPU and workload; docs/performance.md has the conditions.
# For each case: with LoRA off, with it on, and with its fast options.
PEER_DECODE = {
    (1, 0): (6.49, 6.49, 6.82),
    (1, 1): (None, 8.65, 7.41),
    (8, 0): (6.80, 6.79, 7.13),
    (8, 8): (None, 11.24, 9.81),
    (32, 0): (7.59, 7.63, 7.77),
    (32, 1): (None, 9.55, 8.42),
    (32, 32): (None, 20.99, 18.47),
    (128, 0): (10.45, 11.00, 11.01),
    (128, 32): (None, 23.94, 22.97),
}
PEER_PREFILL = {0: (196, 198, 219), 16: (None, 307, 372)}
PEER_LONG_PREFILL = ("1,075", "1,400", None)
PEER_THROUGHPUT = {0: ("6,549", "6,515", "5,882"), 32: (None, "3,673", None)}
PEER_LOAD, PEER_START = (None, 110, 130), (69, 85, 124)


def _mix(count: int) -> str:
    return {0: "base", 1: "1 adapter"}.get(count, f"{count} adapters")


def _long_prefill_ms(driver: Driver, adapters: Adapters) -> float:
    long = Driver(driver.engine, prompt_tokens=30_000)
    return statistics.median(long.seconds(1, 1, adapters) for _ in range(3)) * 1e3


def run(session: Session) -> None:
    driver, layout, adapters = session.driver(), Layout(read_spec(session.model)), session.adapters(32)
    load = driver.load_ms(adapters)
    row = session.table(
        "8B", "case", "Lorakeet", "floor", "vLLM, LoRA off", "vLLM, LoRA on", "vLLM, fast options"
    )
    for (batch, count), peer in PEER_DECODE.items():
        ms = driver.decode_ms(batch, adapters[:count] or BASE)
        row(f"decode ms, batch {batch}, {_mix(count)}", ms, floors.decode_ms(layout, batch, count), *peer)
    for count, peer in PEER_PREFILL.items():
        ms = driver.prefill_ms(adapters[:count] or BASE)
        row(f"prefill ms, {_mix(count)}", ms, floors.prefill_ms(layout, 16, bool(count)), *peer)
    row(
        "prefill ms, one prompt of 30,000, 1 adapter",
        _long_prefill_ms(driver, adapters),
        None,
        *PEER_LONG_PREFILL,
    )
    for count, rates in PEER_THROUGHPUT.items():
        rate = driver.tokens_per_second(adapters[:count] or BASE)
        row(f"output tokens/s, {_mix(count)}", rate, floors.tokens_per_second(layout, count), *rates)
    row("rank-16 adapter, file to servable, ms", load, None, *PEER_LOAD)
    row("start-up, s", session.start_seconds, None, *PEER_START)
    driver.drop(adapters)
