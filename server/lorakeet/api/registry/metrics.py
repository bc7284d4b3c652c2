"""The metrics of loading adapters, and of the tiers that hold them."""

from collections.abc import Iterator

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.api.registry.tiers import Tiers

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class AdapterMetrics(Collector):
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        seconds = Histogram(
            "lorakeet_adapter_load_seconds",
            "Time to load an adapter, by stage",
            ["stage"],
            buckets=_BUCKETS,
            registry=None,
        )
        loads = Counter(
            "lorakeet_adapter_loads", "Loads of an adapter that was not in memory", ["result"], registry=None
        )
        lookups = Counter(
            "lorakeet_adapter_lookups", "Requests, by where their adapter was found", ["tier"], registry=None
        )
        self._families = (seconds, loads, lookups)
        # Every series starts at zero, so that `rate` sees its first event.
        self.seconds = {stage: seconds.labels(stage) for stage in ("fetch", "pack", "upload", "total")}
        self.loads = {result: loads.labels(result) for result in ("success", "refused", "error")}
        self.lookups = {tier: lookups.labels(tier) for tier in ("device", "host", "disk", "source")}

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            yield from family.collect()
        counts = GaugeMetricFamily("lorakeet_adapters", "Adapters in each tier", labels=["tier"])
        sizes = GaugeMetricFamily("lorakeet_adapter_bytes", "Bytes of adapters in each tier", labels=["tier"])
        for tier, held in self._tiers.sizes.items():
            counts.add_metric([tier], len(held))
            sizes.add_metric([tier], sum(held.values()))
        yield counts
        yield sizes
