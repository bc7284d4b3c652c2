"""How soon a second replica of the operator acts once the leader is killed or frozen."""

import signal
import statistics
import time

from lorakeet_operator import kinds
from tests.operator.tenant import OPERATOR_NAMESPACE, OPERATOR_PODS, Tenant, adapter, deployment
from tests.support.cluster import condition, wait_for

ROUNDS = 3


def measure(tenant: Tenant) -> None:
    cluster = tenant.cluster
    cluster.install_chart({"operator": {"replicas": 2}})
    tenant.save("model")
    tenant.apply(deployment())
    tenant.deployment()

    def both_are_ready() -> bool:
        pods = cluster.pods(OPERATOR_PODS, OPERATOR_NAMESPACE)
        return [condition(pod).get("status") for pod in pods] == ["True", "True"]

    def take_over(name: str, by: signal.Signals) -> float:
        wait_for(both_are_ready, "both replicas")
        (lease,) = cluster.get("leases", "--namespace", OPERATOR_NAMESPACE)["items"]
        leader = lease["spec"]["holderIdentity"]
        tenant.save(name)
        started = time.monotonic()
        cluster.kill_container(leader, OPERATOR_NAMESPACE, by=by)
        # As on a lost node, its container must not come back and lead again.
        if by is signal.SIGKILL:
            tenant.api.delete(kinds.POD.path(OPERATOR_NAMESPACE, leader)).raise_for_status()
        tenant.apply(adapter(name))
        tenant.adapter(name)
        seconds = time.monotonic() - started
        if by is signal.SIGSTOP:
            cluster.kill_container(leader, OPERATOR_NAMESPACE)
            tenant.api.delete(kinds.POD.path(OPERATOR_NAMESPACE, leader)).raise_for_status()
        wait_for(lambda: tenant.api.get(kinds.POD.path(OPERATOR_NAMESPACE, leader)).status_code == 404)
        return seconds

    for title, by in ("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP):
        times = [take_over(f"{title}-{index}", by) for index in range(ROUNDS)]
        print(
            f"from the leader being {title} until a new adapter is Ready: "
            f"median {statistics.median(times):.1f} s, worst {max(times):.1f} s"
        )
