"""A release's life on the local cluster. The tests are its stages, in order."""

import shutil

import pytest
import yaml

from tests.support import manual
from tests.support.cluster import condition, wait_for
from tools.local_cluster.cluster import CHART, RELEASE, RELEASE_NAMESPACE
from tools.programs import ROOT, ToolError

CRDS = ROOT / "crds"
RELEASED = [RELEASE, "--namespace", RELEASE_NAMESPACE]
# With no pods, so that no model is loaded.
IDLE = {"model": {"source": "hf://example/model"}, "replicas": 0, "routing": {"mode": "Service"}}
ADAPTER = {"deploymentRef": {"name": "kept"}, "source": "hf://example/adapter"}


def resource(kind, name, spec):
    return {"apiVersion": "lorakeet.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def users_objects(cluster):
    items = cluster.get("inferencedeployments,loraadapters,deployments,services")["items"]
    return {
        (item["kind"], item["metadata"]["uid"], item["metadata"].get("deletionTimestamp")) for item in items
    }


@pytest.fixture(scope="module")
def notes(cluster):
    """Installs into a namespace that admits only restricted pods."""
    cluster.kubectl("create", "namespace", RELEASE_NAMESPACE)
    cluster.kubectl("label", "namespace", RELEASE_NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    return cluster.install_chart()


@pytest.fixture(scope="module")
def kept(cluster, notes):
    cluster.apply(resource("InferenceDeployment", "kept", IDLE), resource("LoRAAdapter", "kept", ADAPTER))
    wait_for(lambda: cluster.get("service/kept", "deployment/kept"))
    wait_for(lambda: condition(cluster.get("loraadapter", "kept")))
    return users_objects(cluster)


def test_it_installs_with_no_monitoring_crds_and_passes_its_own_test(cluster, notes):
    assert "no Prometheus operator" in notes
    assert "does not manage the CRDs" not in notes
    assert "Its account can list loraadapters" in cluster.helm("test", *RELEASED, "--logs")


@pytest.mark.parametrize("example", sorted((ROOT / "examples").rglob("*.yaml")), ids=lambda path: path.stem)
def test_the_api_server_accepts_each_example(cluster, notes, example):
    if example.stem == "keda":
        cluster.kubectl("apply", "--filename", ROOT / "tests/chart/keda.yaml")
        cluster.kubectl("wait", "crd/scaledobjects.keda.sh", "--for=condition=Established")
    answer = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "--filename", example)
    assert answer.count("(server dry run)") == len(list(yaml.safe_load_all(example.read_text())))


def test_the_api_server_accepts_the_manifests_in_the_manual(cluster, notes):
    blocks = [block for page in manual.PAGES for block in manual.manifests(page)]
    check = ["apply", "--dry-run=server", "--validate=strict", "--filename=-"]
    assert cluster.kubectl(*check, stdin="---\n".join(blocks)).count("(server dry run)") >= len(blocks) > 0


def test_an_upgrade_reaches_the_crds_even_after_kubectl_has_applied_them(cluster, kept, tmp_path):
    cluster.kubectl("apply", "--filename", CRDS)
    newer = shutil.copytree(CHART, tmp_path / "chart")
    path = newer / "definitions/loraadapters.yaml"
    crd = yaml.safe_load(path.read_text())
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = "Newer."
    path.write_text(yaml.safe_dump(crd))

    cluster.install_chart({"watchNamespaces": ["default"]}, newer)
    assert "Newer." in cluster.kubectl("get", "crd", crd["metadata"]["name"], "--output=yaml")
    assert "Succeeded" in cluster.helm("test", *RELEASED)
    assert users_objects(cluster) == kept


def test_leaving_the_crds_out_later_deletes_nothing(cluster, kept):
    assert "does not manage the CRDs" in cluster.install_chart(
        {"watchNamespaces": ["default"], "crds": {"install": False}}
    )
    assert users_objects(cluster) == kept
    assert "does not manage the CRDs" not in cluster.install_chart({"watchNamespaces": ["default"]})


def test_its_own_test_fails_when_the_operator_is_gone(cluster, notes):
    cluster.kubectl(
        "delete", "deployment/lorakeet-operator", "--namespace", RELEASE_NAMESPACE, "--cascade=foreground"
    )
    with pytest.raises(ToolError, match="lorakeet-test"):
        cluster.helm("test", *RELEASED)
    assert "The operator answers" not in cluster.kubectl(
        "logs", "lorakeet-test", "--namespace", RELEASE_NAMESPACE
    )


def test_uninstalling_keeps_the_users_resources_and_leaves_nothing_stuck(cluster, kept):
    cluster.helm("uninstall", *RELEASED, "--wait")
    assert users_objects(cluster) == kept
    assert "lorakeet" not in cluster.kubectl(
        "get", "clusterroles,clusterrolebindings,roles,rolebindings", "-A"
    )

    cluster.kubectl("delete", "inferencedeployment/kept", "loraadapter/kept", "--timeout=60s")
    wait_for(lambda: "kept" not in cluster.kubectl("get", "deployments,services,secrets"))
    cluster.kubectl("delete", "--filename", CRDS, "--timeout=60s")


def test_it_installs_over_crds_that_kubectl_applied(cluster):
    cluster.kubectl("apply", "--filename", CRDS)
    assert "does not manage the CRDs" in cluster.install_chart()
    cluster.apply(resource("InferenceDeployment", "later", IDLE))
    wait_for(lambda: cluster.get("deployment", "later"))
