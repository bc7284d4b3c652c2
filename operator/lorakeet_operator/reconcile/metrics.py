"""The operator's own Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

# Prometheus gives every series of this pod a `namespace` label: the operator's own.
_BY_STATE = ["resource_namespace", "deployment", "state"]

RECONCILES = Counter(
    "lorakeet_operator_reconciles", "Reconciles of a deployment and its adapters.", ["result"]
)
RECONCILE_SECONDS = Histogram("lorakeet_operator_reconcile_seconds", "The time that one reconcile takes.")
LEADER = Gauge("lorakeet_operator_leader", "1 in the replica that reconciles, and 0 in those that stand by.")
ERRORS = Counter("lorakeet_operator_errors", "Operations that failed and will be tried again.", ["operation"])
ADAPTERS = Gauge("lorakeet_operator_adapters", "LoRAAdapters that are ready, pending or failed.", _BY_STATE)
REPLICAS = Gauge("lorakeet_operator_replicas", "Server pods that are desired, and ready.", _BY_STATE)
ROLL_STALLED = Gauge(
    "lorakeet_operator_roll_stalled",
    "1 while a fault keeps the pods from matching the spec.",
    ["resource_namespace", "deployment"],
)
ADAPTER_READY_SECONDS = Histogram(
    "lorakeet_operator_adapter_ready_seconds",
    "From first seeing an adapter's spec to finding it Ready.",
    buckets=(0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800),
)

for result in ("ok", "error"):
    RECONCILES.labels(result)
for operation in ("reconcile", "status", "event", "resync", "pod"):
    ERRORS.labels(operation)


def forget(gauge: Gauge, deployment: tuple[str, str]) -> None:
    namespace, name = deployment
    gauge.remove_by_labels({"resource_namespace": namespace, "deployment": name})
