"""Which requests a benchmark sends, and when. Pure."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from lorakeet.commands.bench.chat_traffic import chat_traffic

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
    traffic: str = "fixed"
    sampling: dict[str, float] = field(default_factory=lambda: {"temperature": 0})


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
    models = _models(workload, rng)
    return [
        Call(model, _body(workload, model, *request), due)
        for model, request, due in zip(models, _requests(workload, rng), times, strict=True)
    ]


def _requests(workload: Workload, rng: random.Random) -> Iterator[tuple[str | list[int], int]]:
    """Each prompt, and its number of output tokens."""
    is_text = workload.prompts == "text"
    if workload.traffic == "chat":
        numpy_rng = np.random.default_rng(abs(workload.seed))
        for token_ids, length in chat_traffic(numpy_rng, workload.requests, workload.vocab_size):
            yield " ".join(rng.choices(_WORDS, k=len(token_ids))) if is_text else token_ids, length
        return
    for _ in range(workload.requests):
        if is_text:
            yield " ".join(rng.choices(_WORDS, k=workload.prompt_tokens)), workload.output_tokens
        else:
            yield rng.choices(range(workload.vocab_size), k=workload.prompt_tokens), workload.output_tokens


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


def _body(workload: Workload, model: str, prompt: str | list[int], output_tokens: int) -> bytes:
    body: dict[str, object] = {
        "model": model,
        "max_tokens": output_tokens,
        **workload.sampling,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if workload.ignore_eos:
        body["ignore_eos"] = True
    if workload.endpoint == "chat":
        return msgspec.json.encode(body | {"messages": [{"role": "user", "content": prompt}]})
    return msgspec.json.encode(body | {"prompt": prompt})
