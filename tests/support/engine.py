"""Drives an engine in the test's own process."""

import contextlib
import itertools
from dataclasses import dataclass, field

import torch

from lorakeet.engine.config import EngineConfig
from lorakeet.engine.engine import Engine
from lorakeet.engine.messages import AdapterRef, Failed, Generate, SamplingParams, Started, Token

TRITON = {"backend": "triton", "device": "cuda" if torch.cuda.is_available() else "cpu", "dtype": "float32"}
"""On the GPU if there is one, and else in Triton's interpreter."""

_ids = itertools.count(1)


@dataclass
class Answer:
    request: Generate
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    started: Started | None = None
    finish: str | None = None
    failure: Failed | None = None


def running(model, **config):
    defaults = {
        "device": "cpu",
        "kv_cache_bytes": 8 << 20,
        "adapter_device_bytes": 8 << 20,
        "max_num_seqs": 16,
    }
    return contextlib.closing(Engine(EngineConfig(model=str(model), **defaults | config)))


def cache_tensors(engine):
    return [one for cache in engine.executor.runner.caches for one in cache if isinstance(one, torch.Tensor)]


def ref(folder):
    return folder and AdapterRef(str(folder), str(folder))


def request(prompt, adapter=None, cache_salt=None, **sampling):
    return Generate(next(_ids), list(prompt), SamplingParams(**sampling), ref(adapter), cache_salt)


def prompt(length, seed=0, vocab=259):
    return torch.randint(3, vocab, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


def answers(requests, events):
    found = {request.id: Answer(request) for request in requests}
    for event in events:
        if answer := found.get(getattr(event, "id", None)):
            match event:
                case Started():
                    answer.started = event
                case Failed():
                    answer.failure = event
                case Token():
                    answer.tokens.append(event.token)
                    answer.logprobs.append(event.logprobs)
                    answer.finish = event.finish
    return list(found.values())


def generate(engine, requests):
    for one in requests:
        engine.send(one)
    return answers(requests, drain(engine))


def scored(prompt, adapter=None, max_tokens=6, **sampling):
    return request(prompt, adapter, max_tokens=max_tokens, logprobs=5, prompt_logprobs=5, **sampling)


def reported(answer):
    """The positions, tokens and log-probabilities of everything that the engine scored."""
    assert answer.failure is None, answer.failure
    tokens = answer.request.prompt + answer.tokens
    scores = (answer.started.prompt_logprobs or []) + answer.logprobs
    first = len(tokens) - 1 - len(scores)
    rows = [
        (position, token, value)
        for position, score in enumerate(scores, first)
        for token, value in [(tokens[position + 1], score.chosen), *score.top]
    ]
    return [torch.tensor(column) for column in zip(*rows, strict=True)]


def errors(answer, reference):
    positions, tokens, values = reported(answer)
    return (values - reference[positions, tokens]).abs()


def mixed(folders, lengths=(37, 5, 70, 1, 18), max_tokens=4):
    """One request for each folder, where None is the base model."""
    return [
        scored(prompt(length, seed), folder, max_tokens)
        for seed, (folder, length) in enumerate(zip(folders, itertools.cycle(lengths)))
    ]
