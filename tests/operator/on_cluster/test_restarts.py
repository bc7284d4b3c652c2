"""What a new operator finds, and how it is configured."""

import signal
from contextlib import closing

import pytest

from lorakeet_operator import kinds
from lorakeet_operator.render.secrets import read_catalog_secret
from tests.operator.on_cluster.test_tenants import answers, entry
from tests.operator.tenant import (
    GATEWAY,
    OPERATOR_NAMESPACE,
    OPERATOR_PODS,
    Tenant,
    adapter,
    deployment,
    keys,
)
from tests.support.cluster import ToolError, condition, wait_for
from tools.programs import ROOT


def test_an_unchanged_resource_causes_no_write_even_by_a_new_operator(tenant):
    tenant.save("a")
    tenant.apply(deployment(replicas=2, routing=GATEWAY, cpu="2000m"), adapter("a"))
    tenant.deployment()
    tenant.adapter("a", warmReplicas=1)
    tenant.deployment("Serving", of="Ready")
    watched = [kind for kind in kinds.WATCHED if kind not in (kinds.POD, kinds.DISRUPTION_BUDGET)]

    def versions():
        return [body["metadata"]["resourceVersion"] for kind in watched for body in tenant.every(kind)]

    before, old = versions(), tenant.operator()["metadata"]["name"]
    pid = tenant.cluster.pid(old, OPERATOR_NAMESPACE)
    tenant.cluster.kill_container(old, OPERATOR_NAMESPACE)
    wait_for(lambda: tenant.cluster.pid(old, OPERATOR_NAMESPACE) != pid)
    wait_for(
        lambda: tenant.operator_metric("lorakeet_operator_adapters", resource_namespace=tenant.namespace)
    )
    passes = tenant.operator_metric("lorakeet_operator_reconciles_total")
    wait_for(lambda: tenant.operator_metric("lorakeet_operator_reconciles_total") > passes + 3)
    assert versions() == before


def test_pods_that_found_different_models_are_brought_to_one(tenant):
    first = tenant.save("model", seconds=0)
    tenant.apply(deployment(replicas=0))
    tenant.deployment("ScaledToZero", of="Ready")
    with tenant.operator_down():
        for count in (1, 2):
            tenant.kubectl("scale", "deployment/base", f"--replicas={count}")
            wait_for(lambda count=count: tenant.get(kinds.DEPLOYMENT)["status"]["readyReplicas"] == count)
            other = tenant.save("model", overwritten=True)
        served = {tenant.revision("base", tenant.address(pod)) for pod in tenant.pods()}
        assert served == {first, other}
        tenant.apply(deployment(replicas=2))
        (tenant.files / "model" / "weights.json").unlink()
    pinned = tenant.deployment("ContainerFailed", readyReplicas=1)["status"]["modelRevision"]
    assert {tenant.revision("base") for _ in range(8)} == {pinned}


def test_the_last_good_tenants_outlive_the_operator_and_their_keys_can_still_be_withdrawn(tenant):
    revision = tenant.save("search/sql")
    with closing(Tenant(tenant.cluster)) as team:
        tenant.apply(deployment(tenants=[entry("search", team)]), keys("search-keys", "s1", "s2"))
        team.apply(adapter("sql", "pvc://files/search/sql", deploymentRef=tenant.reference()))
        served = team.adapter("sql", warmReplicas=1)
        before = served["metadata"]["resourceVersion"]
        # Were its pin checked again, the adapter would be lost.
        tenant.save("search/sql", overwritten=True)

        with tenant.traffic("search/sql", key="s1") as outcomes:
            with tenant.operator_down():
                tenant.apply(deployment(tenants=[entry("other", team), entry("search", team)]))
                tenant.apply(keys("search-keys", "s1"), keys("other-keys", "o1"))
                # A status that somebody else wrote, such as a restore from backup, proves nothing.
                team.apply(adapter("restored", "pvc://files/search/sql", deploymentRef=tenant.reference()))
                team.patch(kinds.ADAPTER, "restored/status", status=served["status"])
            body = tenant.deployment("InvalidTenants", of="TenantsAccepted")
            answers(tenant, "base", "s2", 401)
        assert set(outcomes) == {200}
        assert "other and search" in condition(body, "TenantsAccepted")["message"]
        assert tenant.event("base", "InvalidTenants")["type"] == "Warning"
        assert tenant.ask("base", key="o1").status_code == 401
        assert team.adapter("sql", revision=revision)["metadata"]["resourceVersion"] == before
        team.adapter("restored", "RevisionLost")
        assert tenant.ask("search/restored", key="s1").status_code == 404
        stored = read_catalog_secret(tenant.get(kinds.SECRET, "base-lorakeet-catalog"))
        assert [one.name for one in stored.notes.tenants] == ["search"]


def test_a_second_replica_takes_over_from_a_frozen_leader_which_then_ends(tenant, alone):
    def leader():
        (lease,) = alone.get("leases", "--namespace", OPERATOR_NAMESPACE)["items"]
        return lease["spec"].get("holderIdentity")

    def operators():
        return {pod["metadata"]["name"]: pod for pod in alone.pods(OPERATOR_PODS, OPERATOR_NAMESPACE)}

    def last_words(pod):
        return operators()[pod]["status"]["containerStatuses"][0]["lastState"]["terminated"]["message"]

    scale = ["--namespace", OPERATOR_NAMESPACE, "scale", "deployment", "--selector", OPERATOR_PODS]
    tenant.save("v1")
    tenant.apply(deployment(), adapter("a", "pvc://files/v1"))
    first = tenant.operator()["metadata"]["name"]
    alone.kubectl(*scale, "--replicas=2")
    try:
        wait_for(lambda: [condition(pod)["status"] for pod in operators().values()] == ["True", "True"])
        tenant.adapter("a")
        assert leader() == first
        alone.kill_container(first, OPERATOR_NAMESPACE, by=signal.SIGSTOP)
        try:
            revision = tenant.save("v2")
            tenant.apply(adapter("a", "pvc://files/v2"))
            settled = tenant.adapter("a", revision=revision, warmReplicas=1)["metadata"]["resourceVersion"]
            assert leader() != first
        finally:
            alone.kill_container(first, OPERATOR_NAMESPACE, by=signal.SIGCONT)
        wait_for(lambda: "has passed to another replica" in last_words(first))
        assert tenant.adapter("a")["metadata"]["resourceVersion"] == settled
    finally:
        alone.kubectl(*scale, "--replicas=0")
    wait_for(lambda: not operators())
    assert leader() is None
    alone.kubectl(*scale, "--replicas=1")
    wait_for(lambda: condition(tenant.operator())["status"] == "True")


def test_listed_namespaces_are_served_alone_and_the_crds_may_come_late(tenant, alone):
    """The last of the cluster's tests: it leaves the operator watching only its namespaces."""
    with closing(Tenant(alone)) as doomed, closing(Tenant(alone)) as unlisted:
        alone.kubectl("delete", "--filename", ROOT / "crds")
        alone.install_chart(
            {"watchNamespaces": [doomed.namespace, tenant.namespace], "crds": {"install": False}},
            wait=False,
        )
        wait_for(lambda: "no CRD for InferenceDeployment" in tenant.operator_log())
        health = tenant.http.get(f"http://{tenant.operator()['status']['podIP']}:8080/healthz")
        assert (health.status_code, "no CRD" in health.text) == (503, True)
        alone.kubectl("apply", "--filename", ROOT / "crds")
        wait_for(lambda: unlisted.apply(deployment()) is None, "the CRDs")
        tenant.apply(deployment())
        tenant.deployment()

        # A grant works between listed namespaces, and each side is told when the other is not listed.
        team = {"name": "team", "namespaces": [doomed.namespace, unlisted.namespace], "sources": ["s3://b/"]}
        tenant.apply(deployment(tenants=[team]))
        doomed.apply(
            adapter("near", "s3://b/a", deploymentRef=tenant.reference()),
            adapter("far", "s3://b/a", deploymentRef=unlisted.reference()),
        )
        doomed.adapter("near", servedName="team/near")
        doomed.adapter("far", "NotGranted")
        body = tenant.deployment("NamespaceNotWatched", of="TenantsAccepted")
        assert unlisted.namespace in condition(body, "TenantsAccepted")["message"]

        # With its Role goes the operator's right to list the namespace.
        doomed.kubectl("delete", "roles", "--all")
        account = (
            f"system:serviceaccount:{OPERATOR_NAMESPACE}:{tenant.operator()['spec']['serviceAccountName']}"
        )
        with pytest.raises(ToolError, match="Forbidden"):
            unlisted.kubectl("get", "secrets", "--as", account)
        alone.kill_container(tenant.operator()["metadata"]["name"], OPERATOR_NAMESPACE)
        wait_for(lambda: f"cannot list the objects of {doomed.namespace}" in tenant.operator_log())
        for name in "abc":
            revision = tenant.save(name)
            tenant.apply(adapter(name))
            tenant.adapter(name, revision=revision)
        assert tenant.operator()["status"]["containerStatuses"][0]["restartCount"] == 1
        assert unlisted.get(kinds.INFERENCE_DEPLOYMENT)["status"] == {"observedGeneration": -1}
