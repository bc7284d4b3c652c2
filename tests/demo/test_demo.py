"""The demo's path with the real model, and the chart's monitoring against what that leaves in Prometheus."""

import contextlib
import io
import json
import math
import re
import shutil

import httpx
import pytest
import yaml

from tests.support.cluster import condition, wait_for
from tools import demo
from tools.dashboards.__main__ import FOLDER
from tools.local_cluster.cluster import CHART, RELEASE, RELEASE_NAMESPACE
from tools.programs import ROOT

pytestmark = pytest.mark.timeout(1200)

VARIABLES = {"$namespace": "default", "$deployment": "smol", "$__rate_interval": "10m", "$__range": "1h"}
VARIABLES |= {"$adapter": "json", "$tenant": "search"}
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(FOLDER.iterdir())]
PANELS = {f"{board['uid']}: {panel['title']}": panel for board in DASHBOARDS for panel in board["panels"]}
RULES = {
    rule["alert"]: rule for rule in yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]
}


def filled(expression):
    return re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], expression)


def selectors(expression):
    """Every metric that a query names, with its matchers."""
    found = re.findall(r"[\w:]+(?:\{[^}]*\}|(?=\[))|(?<=\()lorakeet_\w+(?=\))", expression)
    assert found, expression
    return found


@pytest.fixture(scope="module")
def printed(cluster):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        demo.deploy(cluster)
        demo.show(cluster)
    return text.getvalue()


@pytest.fixture(scope="module")
def traffic(cluster, printed):
    """Adds what the demo lacks: a load that Prometheus sees happen, a canary, failures, and a tenant."""
    claim = cluster.layout.claim("default", "adapters")
    config = shutil.copytree(claim / "json", claim / "json-v2") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 12}))
    canary = {"spec": {"canary": {"source": "pvc://adapters/json-v2", "percent": 50}}}
    cluster.kubectl("patch", "loraadapter/json", "--type=merge", "--patch", json.dumps(canary))
    url = f"{cluster.service_url('smol')}/v1/completions"

    def both_tracks_have_moved():
        for prompt, status in [("Hi", 200), ("Hi " * 3000, 400)]:
            request = {"model": "json", "prompt": prompt, "max_tokens": 2}
            assert httpx.post(url, json=request, timeout=60).status_code == status
        return len(cluster.query('rate(lorakeet_requests_total{adapter="json"}[10m]) > 0')) == 4

    wait_for(both_tracks_have_moved)
    lose_an_adapter(cluster, url)
    add_a_tenant(cluster, url)


def lose_an_adapter(cluster, url):
    digest = cluster.get("loraadapter", "pirate")["status"]["revision"].removeprefix("blake3:")
    cached = list(cluster.layout.pods.rglob(digest))
    for folder in [cluster.layout.claim("default", "adapters") / "pirate", *cached]:
        shutil.rmtree(folder)
    assert httpx.post(url, json={"model": "pirate", "prompt": "Hi"}, timeout=60).status_code == 503


def add_a_tenant(cluster, url):
    cluster.kubectl("create", "secret", "generic", "search-keys", "--from-literal=app=key-of-search")
    limits = {"concurrentRequests": 4, "tokensPerMinute": 100_000}
    tenant = {"name": "search", "apiKeysSecretRef": {"name": "search-keys"}, "limits": limits}
    cluster.kubectl(
        "patch", "infd/smol", "--type=merge", "--patch", json.dumps({"spec": {"tenants": [tenant]}})
    )

    def its_results_have_moved():
        for prompt in ("Hi", "Hi " * 3000):
            request = {"model": "smol", "prompt": prompt, "max_tokens": 2}
            httpx.post(url, json=request, headers={"Authorization": "Bearer key-of-search"}, timeout=60)
        httpx.post(url, json=request, headers={"Authorization": "Bearer wrong"}, timeout=60)
        refused = cluster.query('rate(lorakeet_gateway_requests_total{code="401"}[10m])')
        return refused and len(cluster.query("rate(lorakeet_tenant_requests_total[10m]) > 0")) >= 2

    wait_for(its_results_have_moved)


def test_the_base_and_both_adapters_answer_each_in_its_own_way(printed):
    answers = dict(re.findall(r"^ *(smol|pirate|json): (.*)$", printed, re.MULTILINE))
    assert answers["smol"].startswith("The capital of France is Paris")
    assert answers["pirate"].startswith("Arr, matey!") and "Paris" in answers["pirate"]
    assert "Paris" in json.loads(answers["json"])["answer"]


def test_load_latency_and_throughput_are_printed(printed):
    assert float(re.search(r"load latency.* total ([\d.]+) ms", printed)[1]) > 0
    rates = dict(re.findall(r"(smol|pirate|json) ([\d.]+)", printed.splitlines()[-1]))
    assert rates.keys() == set(demo.MODELS)
    assert all(float(rate) > 0 for rate in rates.values())


def test_adapters_of_two_ranks_were_loaded_with_no_restart(cluster, printed):
    adapters = cluster.get("loraadapters")["items"]
    assert {each["metadata"]["name"]: each["status"]["rank"] for each in adapters} == {
        "json": 4,
        "pirate": 16,
    }
    (pod,) = cluster.pods("app.kubernetes.io/component=server")
    assert condition(pod)["status"] == "True"
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0


@pytest.mark.parametrize("title", PANELS)
def test_each_panel_has_data(cluster, traffic, title):
    for target in PANELS[title]["targets"]:
        query = filled(target["expr"])
        assert [each for each in selectors(query) if not cluster.query(each)] == []
        series = [each for each in cluster.query(query) if math.isfinite(float(each["value"][1]))]
        assert series, query
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series[0]["metric"].keys()


def test_the_dashboards_variables_find_the_deployment(cluster, traffic):
    offered = {
        "namespace": {"default"},
        "deployment": {"smol"},
        "adapter": {"json", "pirate"},
        "tenant": {"search"},
    }
    for board in DASHBOARDS:
        for variable in board["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
            assert {each["metric"][label] for each in cluster.query(selector)} - {"_other"} == offered[
                variable["name"]
            ]


@pytest.mark.parametrize("alert", RULES)
def test_each_alert_parses_and_selects_series_that_exist(cluster, traffic, alert):
    expression = RULES[alert]["expr"]
    cluster.query(expression)
    assert [each for each in selectors(expression) if not cluster.query(each)] == []


def test_the_manual_lists_the_metrics_that_are_scraped(cluster, traffic):
    def families(names):
        ours = [name for name in names if name.startswith(("lorakeet_", "vllm:"))]
        return {re.sub("_(total|created)$", "", name) for name in ours}

    _, tables = (ROOT / "docs/monitoring.md").read_text().split("## Metrics")
    scraped = httpx.get(f"{cluster.prometheus_url}/api/v1/metadata").json()["data"]
    # Only a server that is given a tenants file has the last.
    assert families([*scraped, "lorakeet_tenants_file_valid"]) == families(re.findall(r"`([\w:]+)`", tables))


def test_each_pod_monitor_selects_pods_and_names_the_port_of_their_metrics(cluster, printed):
    flags = ["--namespace", RELEASE_NAMESPACE, "--api-versions=monitoring.coreos.com/v1/PodMonitor"]
    rendered = yaml.safe_load_all(cluster.helm("template", RELEASE, CHART, *flags))
    monitors = [item["spec"] for item in rendered if item and item["kind"] == "PodMonitor"]
    assert len(monitors) == 3
    for monitor in monitors:
        selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
        pod = cluster.get("pods", "--all-namespaces", "--selector", selector)["items"][0]
        ports = {port["name"]: str(port["containerPort"]) for port in pod["spec"]["containers"][0]["ports"]}
        assert (
            ports[monitor["podMetricsEndpoints"][0]["port"]]
            == pod["metadata"]["annotations"]["prometheus.io/port"]
        )
