"""`spec.autoscaling`, and the scale subresource."""

import yaml

from lorakeet_operator import kinds
from tests.operator.on_cluster.side_by_side import side_by_side
from tests.operator.tenant import GATEWAY, adapter, deployment
from tests.support.cluster import condition, wait_for
from tools.programs import ROOT


@side_by_side
def test_pods_follow_the_load_from_zero_and_back(tenant):
    autoscaling = {
        "minReplicas": 0,
        "maxReplicas": 2,
        "targetRequests": 2,
        "scaleUpSeconds": 1,
        "scaleDownSeconds": 3,
    }
    first, second = tenant.save("first"), tenant.save("second")
    tenant.apply(deployment(autoscaling=autoscaling, routing=GATEWAY), adapter("first"))
    tenant.adapter("first")

    def asleep():
        tenant.deployment("Idle", of="Ready", replicas=0)

    def holder(name):
        return tenant.adapter(name, warmReplicas=1)["status"]["pods"][0]

    asleep()
    ready = condition(tenant.adapter("first", warmReplicas=0))

    tenant.apply(adapter("second"))
    tenant.adapter("second", revision=second)
    asleep()

    tenant.kubectl("scale", "deployment/base", "--replicas=5")
    wait_for(lambda: tenant.get(kinds.DEPLOYMENT)["spec"]["replicas"] == 0)
    wait_for(lambda: len(tenant.every(kinds.POD)) == 1)

    assert tenant.revision("first") == first
    with tenant.traffic("first", clients=8, tokens=100) as outcomes:
        tenant.deployment(readyReplicas=2)
        wait_for(lambda: {holder("first"), holder("second")} == set(tenant.pods()), "each pod's share")
    assert set(outcomes) == {200}
    asleep()
    assert condition(tenant.adapter("first")) == ready
    assert tenant.event("base", "Scaled")


@side_by_side
def test_a_wake_that_waits_for_a_node_is_no_fault(tenant):
    """The pod needs a label that the node has for a while, loses, and gets again, as if it were a new one."""
    label = f"example.com/{tenant.namespace}"
    template = {"spec": {"nodeSelector": {label: "yes"}}}
    autoscaling = {"minReplicas": 0, "maxReplicas": 1, "scaleDownSeconds": 1}
    tenant.save("a")
    tenant.kubectl("label", "node", "local", f"{label}=yes")
    tenant.apply(deployment(autoscaling=autoscaling, routing=GATEWAY, podTemplate=template), adapter("a"))
    ready = condition(tenant.adapter("a"))
    tenant.deployment("Idle", of="Ready", replicas=0)
    wait_for(lambda: len(tenant.every(kinds.POD)) == 1)
    tenant.kubectl("label", "node", "local", f"{label}-")
    with tenant.traffic("a", clients=1) as outcomes:
        body = tenant.deployment("Unschedulable")
        tenant.kubectl("label", "node", "local", f"{label}=yes")
    assert [condition(body, name).get("status") for name in ("Ready", "Progressing", "Stalled")] == [
        "True",
        "True",
        None,
    ]
    assert (set(outcomes), condition(tenant.adapter("a"))) == ({200}, ready)


@side_by_side
def test_a_horizontal_pod_autoscaler_sets_the_count(tenant):
    """The local cluster has no metrics API, so it is the autoscaler's minimum that moves the count."""
    autoscaler = yaml.safe_load((ROOT / "examples/recipes/hpa.yaml").read_text())
    autoscaler["spec"]["minReplicas"] = 2
    name = autoscaler["spec"]["scaleTargetRef"]["name"]
    tenant.apply(deployment(name, replicas=1), autoscaler)
    assert tenant.deployment(name=name, readyReplicas=2)["spec"]["replicas"] == 2
