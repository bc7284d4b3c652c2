"""Requests and tokens by adapter, for a bounded number of adapters."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from lorakeet.api.metrics.exposition import family, labels

OTHER = "_other"
SCRAPE_SECONDS = 60.0
"""Prometheus's default interval."""
_RESULTS = ("success", "cancelled", "rejected", "error")


@dataclass(slots=True)
class Usage:
    """The counters of one adapter on one track, stable or canary."""

    labels: str
    prompt_tokens: int = 0
    generation_tokens: int = 0
    seconds: float = 0.0
    """The total latency of the requests that succeeded."""
    results: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_RESULTS, 0))


class UsageByAdapter:
    """A series exists at zero before it counts, or Prometheus's `increase` would miss its first requests.

    So adapters get their labels as soon as they are served. If there are too many, one that is called takes
    the label of one that never was, and counts as OTHER until its zero has had time to be scraped.
    """

    def __init__(self, max_adapters: int) -> None:
        self._max_adapters = max_adapters
        self._base = Usage(labels(adapter="", track="stable"))
        self._others = {"stable": Usage(labels(adapter=OTHER, track="stable"))}
        self._named: dict[str, dict[str, Usage]] = {}
        self._served: Mapping[str, bool] = {}
        self._unused: dict[str, None] = {}
        """Named adapters that have never been called."""
        self._counts_from: dict[str, float] = {}

    def serve(self, has_canary: Mapping[str, bool]) -> None:
        """Takes the served names. One that is gone keeps its series until another needs the label."""
        self._served = has_canary
        gone = [name for name in self._named if name not in has_canary]
        for name in has_canary:
            if gone and name not in self._named and len(self._named) >= self._max_adapters:
                self._drop(gone.pop(0))
            if name in self._named or (len(self._named) < self._max_adapters and name != OTHER):
                self._add(name)
        if any(has_canary.values()):
            self._others.setdefault("canary", Usage(labels(adapter=OTHER, track="canary")))

    def of(self, adapter: str | None, track: str) -> Usage:
        if adapter is None:
            return self._base
        if adapter not in self._named and adapter in self._served and adapter != OTHER and self._unused:
            self._drop(next(reversed(self._unused)))
            self._add(adapter)
            self._counts_from[adapter] = time.monotonic() + SCRAPE_SECONDS
        self._unused.pop(adapter, None)
        if adapter in self._named and time.monotonic() >= self._counts_from.get(adapter, 0):
            name, tracks = adapter, self._named[adapter]
        else:
            name, tracks = OTHER, self._others
        return tracks.get(track) or tracks.setdefault(track, Usage(labels(adapter=name, track=track)))

    def _add(self, name: str) -> None:
        if name not in self._named:
            self._named[name], self._unused[name] = {}, None
        for track in ("stable", "canary") if self._served[name] else ("stable",):
            if track not in self._named[name]:
                self._named[name][track] = Usage(labels(adapter=name, track=track))

    def _drop(self, name: str) -> None:
        del self._named[name]
        self._unused.pop(name, None)
        self._counts_from.pop(name, None)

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
