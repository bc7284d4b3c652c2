"""Many adapters over 20 stand-in servers: the time to Ready, one more change, and the cost of rest."""

import statistics
import time

from lorakeet_operator import kinds
from lorakeet_operator.reconcile.controller import RESYNC_SECONDS
from tests.operator.tenant import Tenant, adapter, deployment
from tests.support.cluster import condition, wait_for

PODS = 20
CHANGES = 9
REST_SECONDS = RESYNC_SECONDS + 2
"""Long enough to include one of the operator's lists of everything."""


def measure(tenant: Tenant, count: int) -> None:
    tenant.save("model")
    tenant.apply(deployment(replicas=PODS, routing=None, cpu="1"))
    tenant.deployment()
    names = [f"adapter-{index}" for index in range(count)]
    for name in names:
        tenant.save(name)

    started, cpu = time.monotonic(), _cpu_seconds(tenant)
    tenant.apply(*map(adapter, names))
    applied = time.monotonic() - started
    # Listing thousands of resources takes much of a core, so that waits until the operator is nearly done.
    wait_for(
        lambda: tenant.operator_metric("lorakeet_operator_adapters", state="ready") == count, timeout=900
    )
    wait_for(lambda: _ready(tenant) == count, "every adapter", timeout=900, interval=0.5)
    print(
        f"{count} adapters all Ready {time.monotonic() - started:.1f} s after kubectl apply began "
        f"(it took {applied:.1f} s); the operator used {_cpu_seconds(tenant) - cpu:.1f} s of CPU"
    )

    settle(tenant)
    changes = [_change(tenant, name) for name in names[:CHANGES]]
    print(f"one edit, to Ready: median {statistics.median(changes):.2f} s, worst {max(changes):.2f} s")

    rest(tenant)


def rest(tenant: Tenant, seconds: int = REST_SECONDS) -> None:
    settle(tenant)
    writes, cpu = tenant.writes(), _cpu_seconds(tenant)
    time.sleep(seconds)
    print(
        f"at rest for {seconds} s: {tenant.writes() - writes:.0f} writes, "
        f"{(_cpu_seconds(tenant) - cpu) / seconds:.1%} of a core, "
        f"{tenant.operator_metric('process_resident_memory_bytes') / 1e6:.0f} MB"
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


def settle(tenant: Tenant) -> None:
    """Events are posted after the statuses."""
    last = -1.0
    while last != (last := tenant.writes()):
        time.sleep(5)


def _cpu_seconds(tenant: Tenant) -> float:
    return tenant.operator_metric("process_cpu_seconds_total")
