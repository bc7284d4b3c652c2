"""Real servers of a tiny model behind the gateway: how soon an adapter answers, and what a roll costs."""

import statistics
import time
from collections.abc import Callable

from lorakeet_operator import kinds
from tests.operator.tenant import Tenant, adapter, deployment
from tests.support import tiny
from tests.support.cluster import wait_for

ADAPTERS = 15
RESTARTS = 3


def first_answer(tenant: Tenant) -> None:
    names = _start(tenant, ADAPTERS, replicas=1)
    times = []
    for name in names:
        started = time.monotonic()
        tenant.apply(adapter(name))
        _answered(tenant, name)
        times.append(time.monotonic() - started)
    print(f"kubectl apply to an answer: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")

    (pod,) = tenant.pods()
    delays = [_restart(tenant, pod, names) for _ in range(RESTARTS)]
    print(f"a restarted container's model loaded, to {len(names)} adapters' answers: ", end="")
    print(f"median {statistics.median(delays):.2f} s, worst {max(delays):.2f} s")


def roll(tenant: Tenant) -> None:
    (name,) = _start(tenant, 1, replicas=2)
    tenant.apply(adapter(name))
    tenant.adapter(name)

    def under_traffic(what: str, change: Callable[[], object]) -> None:
        old, started = set(tenant.pods()), time.monotonic()
        with tenant.traffic(name, clients=4, tokens=32, stream=True, ignore_eos=True) as outcomes:
            change()
            tenant.deployment()
            wait_for(lambda: not any(tenant.get(kinds.POD, pod) for pod in old - set(tenant.pods())))
        total = outcomes.total()
        print(
            f"{what}: {total} streams in {time.monotonic() - started:.0f} s, {total - outcomes[200]} failed"
        )

    def change(**spec: object) -> Callable[[], object]:
        return lambda: tenant.patch(kinds.INFERENCE_DEPLOYMENT, "base", spec=spec)

    under_traffic("a roll of two servers and two gateways", change(drainSeconds=60))
    under_traffic("a scale-down from two servers to one", change(replicas=1))


def _start(tenant: Tenant, adapters: int, replicas: int) -> list[str]:
    model = tiny.save_model(tenant.files / "model")
    names = [f"adapter-{index}" for index in range(adapters)]
    for seed, name in enumerate(names):
        tiny.save_adapter(tenant.files / name, model, seed=seed)
    tenant.apply(deployment(image=None, routing=None, replicas=replicas, cpu="1"))
    tenant.deployment()
    return names


def _answered(tenant: Tenant, name: str) -> None:
    wait_for(lambda: tenant.ask(name).status_code == 200, f"an answer of {name}", interval=0.01)


def _restart(tenant: Tenant, pod: str, names: list[str]) -> float:
    url = tenant.address(pod)
    tenant.cluster.kill_container(pod, tenant.namespace)
    tenant.until(kinds.INFERENCE_DEPLOYMENT, "base", lambda body: not body["status"]["readyReplicas"])
    # The server opens its port once its model is loaded.
    wait_for(lambda: tenant.http.get(f"{url}/health"), "the model", interval=0.02)
    loaded = time.monotonic()
    for name in names:
        _answered(tenant, name)
    delay = time.monotonic() - loaded
    tenant.deployment(readyReplicas=1)
    return delay
