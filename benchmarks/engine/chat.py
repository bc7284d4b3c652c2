"""Chat-like traffic: uneven prompts and answers, Zipf tokens and adapters, greedy and sampled."""

from pathlib import Path

import numpy as np
from msgspec import structs

from benchmarks.engine.session import Session, change
from benchmarks.workload import BASE, GREEDY, SAMPLED, Adapters, Driver
from lorakeet.commands.bench.chat_traffic import chat_traffic
from lorakeet.engine.messages import AdapterRef, Generate, SamplingParams

NUM_REQUESTS, NUM_ADAPTERS, MAX_MODEL_LEN = 384, 32, 32768
# vLLM 0.26.0 on the same model of GPU; docs/performance.md has the conditions.
PEER = {"greedy": ("3,858", "2,217"), "sampled": ("3,840", "2,209")}


def requests(driver: Driver, adapters: Adapters, sampling: SamplingParams, seed: int = 0) -> list[Generate]:
    rng = np.random.default_rng(seed)
    traffic = chat_traffic(rng, NUM_REQUESTS, driver.engine.info.vocab_size)
    popularity = 1 / np.arange(1, len(adapters) + 1)
    chosen = rng.choice(len(adapters), NUM_REQUESTS, p=popularity / popularity.sum())
    return [
        Generate(next(driver.ids), prompt, structs.replace(sampling, max_tokens=length), adapters[index])
        for (prompt, length), index in zip(traffic, chosen, strict=True)
    ]


def tokens_per_second(driver: Driver, sent: list[Generate]) -> float:
    return sum(request.sampling.max_tokens for request in sent) / driver.run(sent)


def start(
    session: Session, model: Path | None = None, prefix_cache: bool = False
) -> tuple[Driver, list[AdapterRef]]:
    """An engine for this workload, warmed up and with its adapters loaded."""
    driver = session.driver(model, max_model_len=MAX_MODEL_LEN, prefix_cache=prefix_cache)
    driver.load(adapters := session.adapters(NUM_ADAPTERS, model=model))
    driver.seconds(NUM_ADAPTERS, 4, adapters, SAMPLED)
    return driver, adapters


def run(session: Session) -> None:
    driver, adapters = start(session)
    row = session.table(
        "Chat, output tokens/s", "case", "Lorakeet", "beside the first", "vLLM, no LoRA", "vLLM, adapters"
    )
    greedy = tokens_per_second(driver, requests(driver, adapters, GREEDY))
    row("32 adapters, greedy", greedy, None, *PEER["greedy"])
    sampled = tokens_per_second(driver, requests(driver, adapters, SAMPLED))
    row("32 adapters, sampled", sampled, change(sampled, greedy), *PEER["sampled"])
    # In one flow, requests are served in the order of their arrival.
    one_flow = [structs.replace(request, flow="all") for request in requests(driver, adapters, GREEDY)]
    in_order = tokens_per_second(driver, one_flow)
    row("32 adapters, greedy, first come first served", in_order, change(in_order, greedy), None, None)
    base = tokens_per_second(driver, requests(driver, BASE, GREEDY))
    row("base, greedy", base, change(base, greedy), PEER["greedy"][0], None)
    driver.drop(adapters)
