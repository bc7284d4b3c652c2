"""Requests and tokens by adapter, for a bounded number of adapters."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lorakeet.api.metrics.exposition import family, labels

OTHER = "_other"


@dataclass(slots=True)
class Usage:
    """The counters of one adapter on one track, stable or canary."""

    labels: str
    prompt_tokens: int = 0
    generation_tokens: int = 0
    seconds: float = 0.0
    """The total latency of the requests that succeeded."""
    results: dict[str, int] = field(default_factory=lambda: {"success": 0})


class UsageByAdapter:
    def __init__(self, is_served: Callable[[str], bool], max_adapters: int) -> None:
        self._is_served = is_served
        self._max_adapters = max_adapters
        self._base = Usage(labels(adapter="", track="stable"))
        self._others: dict[str, Usage] = {}
        self._named: dict[str, dict[str, Usage]] = {}

    def of(self, adapter: str | None, track: str) -> Usage:
        if adapter is None:
            return self._base
        if adapter not in self._named and self._is_served(adapter) and adapter != OTHER:
            if len(self._named) >= self._max_adapters:
                self._named = {name: tracks for name, tracks in self._named.items() if self._is_served(name)}
            if len(self._named) < self._max_adapters:
                self._named[adapter] = {}
        name, tracks = (adapter, self._named[adapter]) if adapter in self._named else (OTHER, self._others)
        if track not in tracks:
            tracks[track] = Usage(labels(adapter=name, track=track))
        return tracks[track]

    def text(self) -> str:
        usages = [self._base, *self._others.values()]
        usages += [usage for tracks in self._named.values() for usage in tracks.values()]
        prompt, generation = "lorakeet_prompt_tokens_total", "lorakeet_generation_tokens_total"
        requests, seconds = "lorakeet_requests_total", "lorakeet_adapter_request_seconds"
        return "".join(
            [
                family(
                    prompt,
                    "counter",
                    "Tokens of prompts, cached ones included.",
                    [f"{prompt}{{{u.labels}}} {u.prompt_tokens}\n" for u in usages],
                ),
                family(
                    generation,
                    "counter",
                    "Tokens generated.",
                    [f"{generation}{{{u.labels}}} {u.generation_tokens}\n" for u in usages],
                ),
                family(
                    requests,
                    "counter",
                    "Completion and chat requests that have ended.",
                    [
                        f'{requests}{{{u.labels},result="{result}"}} {count}\n'
                        for u in usages
                        for result, count in u.results.items()
                    ],
                ),
                family(
                    seconds,
                    "summary",
                    "From arrival to the end, of requests that succeeded.",
                    [
                        f"{seconds}_sum{{{u.labels}}} {u.seconds:.6f}\n"
                        f"{seconds}_count{{{u.labels}}} {u.results['success']}\n"
                        for u in usages
                    ],
                ),
            ]
        )
