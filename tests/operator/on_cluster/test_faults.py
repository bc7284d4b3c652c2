"""Faults under steady traffic through the gateway. Each must end with a true status."""

import os
import signal

import pytest

from lorakeet_operator import kinds
from tests.operator.tenant import GATEWAY, OPERATOR_NAMESPACE, Tenant, adapter, deployment
from tests.support.cluster import condition, wait_for


@pytest.fixture(scope="module")
def serving(alone):
    tenant = Tenant(alone)
    tenant.save("model")
    tenant.save("steady")
    tenant.apply(deployment(replicas=3, routing=GATEWAY), adapter("steady", warmReplicas=3))
    yield tenant
    tenant.close()


@pytest.fixture
def tenant(serving):
    assert_status_is_true(serving)
    with serving.traffic("steady") as outcomes:
        yield serving
        assert_status_is_true(serving)
    assert set(outcomes) == {200}


def assert_status_is_true(tenant):
    tenant.deployment(readyReplicas=3)
    wait_for(lambda: tenant.adapter("steady", warmReplicas=3)["status"]["pods"] == tenant.pods())
    addresses = [tenant.address(pod) for pod in tenant.pods()]
    for name in (body["metadata"]["name"] for body in tenant.every(kinds.ADAPTER)):
        revision = tenant.adapter(name)["status"]["revision"]
        assert [tenant.revision(name, url) for url in addresses] == [revision] * 3


def test_the_operator_is_killed_in_the_middle_of_a_change(tenant):
    revisions = {f"new-{index}": tenant.save(f"new-{index}", seconds=index / 4) for index in range(10)}
    edited = tenant.save("edited", seconds=2)
    operator = tenant.operator()["metadata"]["name"]
    tenant.apply(*map(adapter, revisions), adapter("steady", "pvc://files/edited", warmReplicas=3))
    tenant.adapter("new-0")
    tenant.cluster.kill_container(operator, OPERATOR_NAMESPACE)
    for name, revision in (revisions | {"steady": edited}).items():
        tenant.adapter(name, revision=revision)


def test_the_api_server_restarts(tenant):
    tenant.save("before")
    tenant.apply(adapter("before"))
    tenant.adapter("before")
    operator = tenant.cluster.pid(tenant.operator()["metadata"]["name"], OPERATOR_NAMESPACE)
    tenant.cluster.stop_api_server()
    try:
        for _ in range(20):
            tenant.revision("before")
        # Stopped, the operator misses the deletion, and its watches are too old to resume.
        os.kill(operator, signal.SIGSTOP)
    finally:
        tenant.cluster.start_api_server()
    try:
        tenant.delete(kinds.ADAPTER, "before")
        tenant.cluster.restart_api_server()
    finally:
        os.kill(operator, signal.SIGCONT)
    revision = tenant.save("after")
    tenant.apply(adapter("after"))
    tenant.adapter("after", revision=revision)
    wait_for(lambda: tenant.ask("before").status_code == 404)


def test_a_pod_is_deleted(tenant):
    victim = tenant.pods()[0]
    tenant.delete(kinds.POD, victim)
    tenant.until(kinds.ADAPTER, "steady", lambda body: victim not in body["status"]["pods"])


def test_a_container_is_killed_and_a_pod_replaced_while_the_operator_is_down(tenant):
    killed, deleted, spared = tenant.pods()
    revision = tenant.revision("steady")
    with tenant.operator_down():
        tenant.cluster.kill_container(killed, tenant.namespace)
        tenant.delete(kinds.POD, deleted)
        (new,) = wait_for(lambda: set(tenant.pods()) - {killed, spared})
        wait_for(lambda: tenant.get(kinds.POD, killed)["status"]["containerStatuses"][0]["restartCount"])
        for pod in (killed, new):
            assert wait_for(lambda pod=pod: tenant.revision("steady", tenant.address(pod))) == revision


def test_a_pod_that_hangs_delays_no_other(tenant):
    hung, *others = tenant.pods()
    revision = tenant.save("meanwhile")
    tenant.cluster.kill_container(hung, tenant.namespace, by=signal.SIGSTOP)
    try:
        tenant.apply(adapter("meanwhile"))
        tenant.adapter("meanwhile")
        # Ready only once no route leads to the pod that cannot know of it.
        assert condition(tenant.get(kinds.POD, hung))["status"] == "False"
        assert [tenant.revision("meanwhile", tenant.address(pod)) for pod in others] == [revision] * 2
        tenant.deployment("Starting", readyReplicas=2)
    finally:
        tenant.cluster.kill_container(hung, tenant.namespace, by=signal.SIGCONT)
    wait_for(lambda: tenant.revision("meanwhile", tenant.address(hung)))
