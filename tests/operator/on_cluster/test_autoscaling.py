from lorakeet_operator import kinds
from tests.operator.tenant import adapter, deployment
from tests.support.cluster import condition, wait_for


def test_pods_follow_the_load_from_zero_and_back(tenant):
    autoscaling = {
        "minReplicas": 0,
        "maxReplicas": 2,
        "targetRequests": 2,
        "scaleUpSeconds": 1,
        "scaleDownSeconds": 3,
    }
    first, second = tenant.save("first"), tenant.save("second")
    tenant.apply(deployment(autoscaling=autoscaling, routing={"gateway": {"replicas": 1}}), adapter("first"))
    tenant.adapter("first")

    def asleep():
        tenant.deployment("Idle", of="Ready", replicas=0)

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
        warm = wait_for(
            lambda: (
                {tenant.adapter(name, warmReplicas=1)["status"]["pods"][0] for name in ("first", "second")}
                == set(tenant.pods())
            )
        )
    assert warm and set(outcomes) == {200}
    asleep()
    assert condition(tenant.adapter("first")) == ready
    assert tenant.event("base", "Scaled")
