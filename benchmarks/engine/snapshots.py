"""What the prefix cache's snapshots of a recurrent state cost and save, for Qwen3.5-9B's shape."""

from msgspec import structs

from benchmarks.engine import chat
from benchmarks.engine.session import Session
from benchmarks.workload import SAMPLED, Adapters, Driver, write_model

FIRST_TURN_TOKENS, SECOND_TURN_TOKENS = 4096, 64


def run(session: Session) -> None:
    model = write_model(session.folder / "qwen3.5-9b", "qwen3.5-9b")
    row = session.table(
        "Qwen3.5-9B, 32 adapters",
        "prefix cache",
        "chat, sampled, output tokens/s",
        "second turn's prefill, ms",
    )
    for prefix_cache in False, True:
        driver, adapters = chat.start(session, model, prefix_cache)
        rate = chat.tokens_per_second(driver, chat.requests(driver, adapters, SAMPLED))
        row("on" if prefix_cache else "off", rate, _second_turn_ms(driver, adapters))


def _second_turn_ms(driver: Driver, adapters: Adapters) -> float:
    [second] = Driver(driver.engine, FIRST_TURN_TOKENS + SECOND_TURN_TOKENS).requests(1, 1, adapters)
    driver.run([structs.replace(second, id=next(driver.ids), prompt=second.prompt[:FIRST_TURN_TOKENS])])
    return driver.run([structs.replace(second, id=next(driver.ids))]) * 1e3
