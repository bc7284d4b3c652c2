"""Many adapters over 20 stand-in servers: the time to Ready, one more change, and the cost of rest."""

import statistics
import time

import psutil

from lorakeet_operator import kinds
from tests.operator.tenant import OPERATOR_NAMESPACE, Tenant, adapter, deployment
from tests.support.cluster import condition, wait_for

PODS = 20
CHANGES = 9
REST_SECONDS = 120
"""Two of the operator's resyncs."""


def measure(tenant: Tenant, count: int) -> None:
    tenant.save("model")
    tenant.apply(deployment(replicas=PODS, routing=None, cpu="1"))
    tenant.deployment()
    names = [f"adapter-{index}" for index in range(count)]
    for name in names:
        tenant.save(name)
    operator = psutil.Process(tenant.cluster.pid(tenant.operator()["metadata"]["name"], OPERATOR_NAMESPACE))

    started, cpu = time.monotonic(), _cpu_seconds(operator)
    tenant.apply(*map(adapter, names))
    applied = time.monotonic() - started
    wait_for(lambda: _ready(tenant) == count, "every adapter", timeout=900, interval=1)
    print(
        f"{count} adapters all Ready {time.monotonic() - started:.1f} s after kubectl apply began "
        f"(it took {applied:.1f} s); the operator used {_cpu_seconds(operator) - cpu:.1f} s of CPU"
    )

    _settle(tenant)
    changes = [_change(tenant, name) for name in names[:CHANGES]]
    print(f"one edit, to Ready: median {statistics.median(changes):.2f} s, worst {max(changes):.2f} s")

    _settle(tenant)
    writes, cpu = tenant.writes(), _cpu_seconds(operator)
    time.sleep(REST_SECONDS)
    print(
        f"at rest for {REST_SECONDS} s: {tenant.writes() - writes:.0f} writes, "
        f"{(_cpu_seconds(operator) - cpu) / REST_SECONDS:.1%} of a core, "
        f"{operator.memory_info().rss / 1e6:.0f} MB"
    )
    catalog = tenant.get(kinds.SECRET, "base-lorakeet-catalog")["data"]["catalog"]
    print(f"the stored catalog has {len(catalog) * 3 // 4 // 1024} KiB")


def _change(tenant: Tenant, name: str) -> float:
    revision = tenant.save(f"{name}-next")
    started = time.monotonic()
    tenant.apply(adapter(name, f"pvc://files/{name}-next"))
    tenant.adapter(name, revision=revision)
    return time.monotonic() - started


def _ready(tenant: Tenant) -> int:
    return sum(condition(body).get("status") == "True" for body in tenant.every(kinds.ADAPTER))


def _settle(tenant: Tenant) -> None:
    """Events are posted after the statuses."""
    last = -1.0
    while last != (last := tenant.writes()):
        time.sleep(5)


def _cpu_seconds(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:2]))
