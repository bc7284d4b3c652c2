"""The metrics at /metrics, and the recorder of one request's."""

import itertools
import time
from typing import Literal

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector

from lorakeet.api.admission import Admission
from lorakeet.api.metrics.adapters import OTHER, Usage, UsageByAdapter
from lorakeet.api.metrics.exposition import Histograms, family, labels
from lorakeet.api.metrics.tenants import UsageByTenant
from lorakeet.api.metrics.vllm import SchedulerGauges
from lorakeet.api.registry.registry import Registry
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import SchedulerStats, StepStats

Result = Literal["success", "cancelled", "rejected", "error"]

_MAX_UNLOADABLE = 256
_LORA = ("false", "true")
_STEP_BUCKETS = (
    0.002, 0.004, 0.006, 0.008, 0.01, 0.0125, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5, 10,
)  # fmt: skip
_WAIT_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_REQUEST_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 10, 15, 30, 60, 120, 300, 900)


class Metrics:
    def __init__(
        self,
        client: EngineClient,
        registry: Registry,
        admission: Admission,
        threads: Collector,
        max_sequences: int,
        max_adapters: int,
    ) -> None:
        self.usages = UsageByAdapter(max_adapters)
        self.tenants = UsageByTenant()
        self._registry, self._registry_updates = registry, -1
        self.first_token = Histograms(
            "lorakeet_time_to_first_token_seconds",
            "From arrival to a sequence's first token.",
            _WAIT_BUCKETS,
            lora=_LORA,
        )
        self.inter_token = Histograms(
            "lorakeet_inter_token_seconds", "Between two tokens of a sequence.", _STEP_BUCKETS, lora=_LORA
        )
        self.request = Histograms(
            "lorakeet_request_seconds",
            "From arrival to the end, of requests that succeeded.",
            _REQUEST_BUCKETS,
            lora=_LORA,
        )
        self.queue = Histograms(
            "lorakeet_queue_seconds",
            "A sequence's wait in the engine for its first step.",
            _WAIT_BUCKETS,
            lora=_LORA,
        )
        self._step = Histograms(
            "lorakeet_step_seconds",
            "One step of the engine.",
            _STEP_BUCKETS,
            phase=("prefill", "decode"),
            lora=_LORA,
        )
        self.scheduler_gauges = SchedulerGauges(client.info, registry, max_sequences)
        self._admission = admission
        self._collectors = CollectorRegistry()
        self._collectors.register(registry.metrics)
        self._collectors.register(threads)
        client.subscribe(SchedulerStats, self.scheduler_gauges.update)
        client.subscribe(
            StepStats, lambda step: self._step.of(step.phase, _LORA[step.lora]).observe(step.seconds)
        )

    def for_request(self, adapter: str | None, known: bool) -> "RequestMetrics":
        """An adapter that is not `known` to the caller counts as a name that does not exist."""
        self._follow_registry()
        return RequestMetrics(self, adapter if known or adapter is None else OTHER)

    def _follow_registry(self) -> None:
        if self._registry_updates != self._registry.updates:
            self._registry_updates = self._registry.updates
            self.usages.serve({name: bool(entry.canary) for name, entry in self._registry.entries.items()})

    def _unloadable(self) -> str:
        name = "lorakeet_adapter_unloadable"
        lines = {
            f"{name}{{{labels(adapter=entry.name, tenant=entry.tenant, reason=refusal.reason)}}} 1\n"
            for entry, refusal in itertools.islice(self._registry.unloadable(), _MAX_UNLOADABLE)
        }
        return family(name, "gauge", "A served adapter whose latest load on this pod failed.", lines)

    def text(self) -> bytes:
        self._follow_registry()
        parts = (
            self.scheduler_gauges,
            self._admission,
            self.first_token,
            self.inter_token,
            self.request,
            self.queue,
            self._step,
            self.usages,
            self.tenants,
        )
        text = "".join([*(part.text() for part in parts), self._unloadable()])
        return text.encode() + generate_latest(self._collectors)


class RequestMetrics:
    """Records one request. Create it when the request arrives."""

    def __init__(self, metrics: Metrics, adapter: str | None) -> None:
        self._metrics = metrics
        self._adapter = adapter
        self._lora = _LORA[adapter is not None]
        self._inter_token = metrics.inter_token.of(self._lora)
        self._arrived_at = time.monotonic()
        self._ended = False
        self._usage: Usage

    def set_track(self, track: str) -> None:
        """Call this before any token is recorded."""
        self._usage = self._metrics.usages.of(self._adapter, track)

    def started(self, prompt_tokens: int, queue_seconds: float) -> None:
        self._usage.prompt_tokens += prompt_tokens
        self._metrics.queue.of(self._lora).observe(queue_seconds)

    def token(self, at: float, previous_at: float | None, count: int) -> None:
        self._usage.generation_tokens += count
        if previous_at is None:
            self._metrics.first_token.of(self._lora).observe(at - self._arrived_at)
        else:
            self._inter_token.observe(at - previous_at)

    def end(self, result: Result) -> None:
        """Only the first call counts."""
        if self._ended:
            return
        self._ended = True
        if not hasattr(self, "_usage"):
            self.set_track("stable")
        self._usage.results[result] += 1
        if result == "success":
            seconds = time.monotonic() - self._arrived_at
            self._usage.seconds += seconds
            self._metrics.request.of(self._lora).observe(seconds)
