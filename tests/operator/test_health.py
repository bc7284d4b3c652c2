"""What Flux and Argo CD make of a status. Argo's rule is the shipped script, run by Lua."""

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from lorakeet_operator.plan import catalog as catalogs
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.deployment_status import ObservedState, deployment_status
from lorakeet_operator.plan.revisions import CheckResults, select_revisions
from lorakeet_operator.resources.crds import definitions
from tests.operator.objects import BASE, adapter, deployment, server
from tests.operator.test_catalog import ACCESS, EMPTY, admitted, status
from tools.programs import ROOT

SCRIPTS = yaml.safe_load((ROOT / "examples/recipes/argocd-health.yaml").read_text())["data"]
KSTATUS = {"Healthy": "Current", "Progressing": "InProgress", "Degraded": "Failed"}


def argo(kind, body):
    lua = LuaRuntime()
    lua.globals().obj = lua.table_from(body, recursive=True)
    return lua.execute(SCRIPTS[f"resource.customizations.health.lorakeet.dev_{kind}"]).status


def kstatus(body):
    """The rule that kstatus documents for a resource of a kind that it does not know."""
    if body["status"].get("observedGeneration") not in (None, body["metadata"]["generation"]):
        return "InProgress"
    holds = {one["type"]: one["status"] == "True" for one in body["status"].get("conditions", [])}
    if holds.get("Stalled"):
        return "Failed"
    return "InProgress" if holds.get("Reconciling") or holds.get("Ready") is False else "Current"


def assert_health(kind, status, expected, generation=1):
    body = {"metadata": {"generation": generation}, "status": status}
    assert (argo(kind, body), kstatus(body)) == (expected, KSTATUS[expected])


def observe(resource, updated=1, **more):
    counts = {"observedGeneration": 1, "replicas": 1, "readyReplicas": 1, "updatedReplicas": updated}
    workload = {"metadata": {"generation": 1}, "spec": {"replicas": 1}, "status": counts}
    pod, usual = server("pod"), {"blocked": None, "fault": None, "cpu": None, "throttled": False}
    observed = ObservedState(resource, 1, [pod], [], [workload], True, pod.report.model, **usual | more)
    return deployment_status(observed, 0)[0]


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({}, "Healthy"),
        ({"updated": 0}, "Progressing"),
        ({"updated": 0, "fault": Cause("ImagePullFailed", "")}, "Degraded"),
        ({"held": Cause("CheckingAdapters", "", fault=False)}, "Progressing"),
        ({"held": Cause("IncompatibleAdapters", "")}, "Degraded"),
        ({"tenant_problem": Cause("InvalidTenants", "")}, "Degraded"),
    ],
)
def test_a_roll_shows_its_health_though_the_deployment_stays_ready(state, expected):
    resource = deployment(routing={"mode": "Service"})
    later = observe(resource.model_copy(update={"status": observe(resource)}), **state)
    assert later.conditions[0].status == "True"
    assert_health("InferenceDeployment", later.dump(), expected)


def test_an_adapter_is_progressing_until_it_is_served_or_refused():
    waiting = select_revisions(adapter("a"), CheckResults(None, None), ACCESS, BASE)
    refusals = {waiting.checks[0]: Cause("InvalidAdapter", "")}
    refused = select_revisions(adapter("a"), CheckResults(None, None, refusals=refusals), ACCESS, BASE)
    for revisions, expected in ((waiting, "Progressing"), (refused, "Degraded"), (admitted("a"), "Healthy")):
        report, _ = status(revisions, catalogs.next_catalog(EMPTY, [revisions], [], 0), [])
        assert_health("LoRAAdapter", report.dump(), expected)
        assert_health("LoRAAdapter", report.dump(), "Progressing", generation=2)


@pytest.mark.parametrize("crd", definitions(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_a_resource_that_the_operator_has_not_seen_is_progressing(crd):
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert_health(crd["spec"]["names"]["kind"], schema["properties"]["status"]["default"], "Progressing")
