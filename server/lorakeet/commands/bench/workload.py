"""Which requests a benchmark sends, and when. Pure."""

import itertools
import random
from dataclasses import dataclass

import msgspec

# Each is one token in common vocabularies.
_WORDS = ("time", "year", "day", "man", "way", "life", "world", "hand", "part", "work", "home", "room")


@dataclass(frozen=True)
class Workload:
    endpoint: str
    model: str
    adapters: list[str]
    base_share: float
    popularity: str
    zipf_exponent: float
    prompts: str
    prompt_tokens: int
    output_tokens: int
    vocab_size: int
    ignore_eos: bool
    seed: int
    requests: int
    concurrency: int | None
    rate: float | None


@dataclass(frozen=True)
class Call:
    model: str
    body: bytes
    due: float
    """Seconds after the start."""


def calls(workload: Workload) -> list[Call]:
    rng = random.Random(workload.seed)
    gaps = (rng.expovariate(workload.rate) if workload.rate else 0.0 for _ in range(workload.requests - 1))
    times = itertools.accumulate(gaps, initial=0.0)
    return [
        Call(model, _body(workload, model, rng), due)
        for model, due in zip(_models(workload, rng), times, strict=True)
    ]


def _models(workload: Workload, rng: random.Random) -> list[str]:
    adapters, count, share = workload.adapters, workload.requests, workload.base_share
    if not adapters:
        return [workload.model] * count
    if workload.popularity == "zipf":
        weights = [rank**-workload.zipf_exponent for rank in range(1, len(adapters) + 1)]
        choices = itertools.cycle(rng.choices(adapters, weights, k=count))
    else:
        choices = itertools.cycle(adapters)
    return [workload.model if int((i + 1) * share) > int(i * share) else next(choices) for i in range(count)]


def _body(workload: Workload, model: str, rng: random.Random) -> bytes:
    prompt: str | list[int]
    if workload.prompts == "text":
        prompt = " ".join(rng.choices(_WORDS, k=workload.prompt_tokens))
    else:
        prompt = rng.choices(range(workload.vocab_size), k=workload.prompt_tokens)
    body: dict[str, object] = {
        "model": model,
        "max_tokens": workload.output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.ignore_eos:
        body["ignore_eos"] = True
    if workload.endpoint == "chat":
        return msgspec.json.encode(body | {"messages": [{"role": "user", "content": prompt}]})
    return msgspec.json.encode(body | {"prompt": prompt})
