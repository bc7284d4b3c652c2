"""The gateway's own metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, help: str, label: str, *values: str) -> Counter:
            family = Counter(f"lorakeet_gateway_{name}", help, [label], registry=registry)
            for value in values:
                family.labels(value)
            return family

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(f"lorakeet_gateway_{name}_seconds", help, buckets=_BUCKETS, registry=registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"lorakeet_gateway_{name}", help, labels, registry=registry)

        self.requests = counter("requests", "By status; 499: the client left first", "code", "200")
        self.routes = counter(
            "routes", "By what the chosen pod already held", "match", "prefix", "adapter", "none"
        )
        self.retries = counter("retries", "Attempts after a request's first", "cause", "connection", "status")
        self.hold = histogram("hold", "Time waited for a ready pod, by requests that found none")
        self.first_byte = histogram("first_byte", "From a request's arrival to the first byte of its answer")
        self.held = gauge("held_requests", "Requests that wait for a ready pod")
        self.in_flight = gauge("in_flight_requests", "Requests being proxied")
        self.pods = gauge("pods", "Server pods that it knows of", "state")
