"""The gauges that Gateway API's endpoint picker and existing autoscalers read, under vLLM's names."""

import re
import time

from lorakeet.api.metrics.exposition import labels, single
from lorakeet.api.registry.registry import Registry
from lorakeet.engine.config import EngineInfo
from lorakeet.engine.messages import SchedulerStats

_UNLABELLED = re.compile(r"^(vllm:\w+) ", re.MULTILINE)


class SchedulerGauges:
    def __init__(self, info: EngineInfo, registry: Registry, max_sequences: int) -> None:
        self._info = info
        self._registry = registry
        self._max_sequences = max_sequences
        self._stats = SchedulerStats(0, 0, 0.0, [], 0, info.threads)
        self._adapters, self._adapters_changed_at = "", 0.0
        self.has_trainer = False
        """TRL finds a gauge only if braces follow its name. To Prometheus, empty ones change nothing."""

    def update(self, stats: SchedulerStats) -> None:
        self._stats = stats

    def text(self) -> str:
        stats, info, registry = self._stats, self._info, self._registry
        mean = registry.mean_adapter_bytes
        adapters = labels(
            max_lora=max(1, int(info.adapter_device_bytes // mean)) if mean else self._max_sequences,
            # The picker takes these to be the ones that need no load, so idle ones count too.
            running_lora_adapters=",".join(registry.residents().on_device),
            waiting_lora_adapters=self._names(stats.waiting_adapters),
        )
        if adapters != self._adapters:
            self._adapters, self._adapters_changed_at = adapters, time.time()
        cache = labels(
            block_size=info.block_size,
            num_gpu_blocks=info.num_blocks,
            kv_cache_size_tokens=info.block_size * info.num_blocks,
        )
        waiting = stats.waiting + registry.waiting
        series = [
            ("vllm:num_requests_running", "gauge", "Sequences in the batch.", stats.running, ""),
            (
                "vllm:num_requests_waiting",
                "gauge",
                "Sequences that wait for room or an adapter.",
                waiting,
                "",
            ),
            (
                "vllm:kv_cache_usage_perc",
                "gauge",
                "Share of the KV cache in use, 0 to 1.",
                stats.kv_usage,
                "",
            ),
            ("vllm:cache_config_info", "gauge", "The shape of the KV cache.", 1, cache),
            (
                "vllm:lora_requests_info",
                "gauge",
                "When these labels last changed.",
                self._adapters_changed_at,
                adapters,
            ),
            (
                "lorakeet_preemptions_total",
                "counter",
                "Sequences preempted because the KV cache was full.",
                stats.preemptions,
                "",
            ),
        ]
        text = "".join(single(*each) for each in series)
        return _UNLABELLED.sub(r"\1{} ", text) if self.has_trainer else text

    def _names(self, revisions: list[str]) -> str:
        return ",".join(
            sorted({name for revision in revisions for name in self._registry.names_of(revision)})
        )
