"""What the chart renders, with no cluster."""

import json
import re
import shutil

import pytest
import yaml

from tools.dashboards.__main__ import FOLDER, files
from tools.local_cluster.cluster import CHART
from tools.programs import ROOT, ToolError, output, program

MONITORING = [f"--api-versions=monitoring.coreos.com/v1/{kind}" for kind in ("PodMonitor", "PrometheusRule")]
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
DIGEST = f"example.com:5000/cuda@sha256:{'0' * 64}"


def render(values=None, *flags, release="lorakeet", chart=CHART):
    text = output(
        [program("helm"), "template", release, chart, "--values=-", *flags], json.dumps(values or {})
    )
    return [item for item in yaml.safe_load_all(text) if item]


def of_kind(kind, objects):
    return [item for item in objects if item["kind"] == kind]


def operator_pod(values):
    return of_kind("Deployment", render(values))[0]["spec"]["template"]


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def settings(values=DEFAULTS, prefix=""):
    """Each value's default, by its dotted name. The maps that are passed on whole count as one."""
    found = {}
    for key, value in values.items():
        if isinstance(value, dict) and value and key not in ("resources", "labels"):
            found |= settings(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found


def test_helm_lint_passes():
    assert "0 chart(s) failed" in output([program("helm"), "lint", "--strict", CHART])


def test_images_come_from_the_registry_and_tag_unless_given_whole():
    image = {
        "registry": "example.com:5000/team/",
        "tag": "7",
        "serverCuda": DIGEST,
        "pullSecrets": ["a", "b"],
    }
    pod = operator_pod({"image": image})
    assert pod["spec"]["containers"][0]["image"] == "example.com:5000/team/lorakeet-operator:7"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "a"}, {"name": "b"}]
    assert variables(pod)["LORAKEET_SERVER_IMAGE_CPU"] == "example.com:5000/team/lorakeet-server-cpu:7"
    assert variables(pod)["LORAKEET_SERVER_IMAGE_CUDA"] == DIGEST
    assert variables(pod)["LORAKEET_IMAGE_PULL_SECRETS"] == "a,b"


def test_make_push_builds_and_pushes_the_images_that_the_chart_names():
    done = output(["make", "--silent", "push", "DOCKER=echo", "REGISTRY=example.com/team"], cwd=ROOT)
    given = variables(operator_pod({"image": {"registry": "example.com/team"}}))
    named = {
        given[f"LORAKEET_{name}"] for name in ("OPERATOR_IMAGE", "SERVER_IMAGE_CPU", "SERVER_IMAGE_CUDA")
    }
    targets, built = zip(*re.findall(r"^build --target (\S+) --tag (\S+)", done, re.MULTILINE), strict=True)
    assert set(built) == set(re.findall(r"^push (\S+)", done, re.MULTILINE)) == named
    assert done.count("--platform linux/amd64") == len(targets)
    assert set(targets) <= set(re.findall(r" AS (\S+)", (ROOT / "Dockerfile").read_text()))


def test_placement_reaches_the_pod_and_labels_cannot_change_its_selector():
    placement = {
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {}},
        "priorityClassName": "high",
    }
    labels = {"team": "ml", "app.kubernetes.io/component": "other"}
    pod = operator_pod({"operator": placement | {"podLabels": labels, "env": [{"name": "A", "value": "1"}]}})
    assert placement.items() <= pod["spec"].items()
    assert pod["metadata"]["labels"]["team"] == "ml"
    assert pod["metadata"]["labels"]["app.kubernetes.io/component"] == "operator"
    assert variables(pod)["A"] == "1"


def test_listed_namespaces_get_roles_and_nothing_cluster_wide():
    objects = render({"watchNamespaces": ["a", "123"], "crds": {"install": False}}, *MONITORING)
    *watched, election = (role["metadata"] for role in of_kind("RoleBinding", objects))
    assert [role["namespace"] for role in watched] == ["a", "123"]
    assert election["name"].endswith("-election")
    assert all("namespace" in item["metadata"] for item in objects)
    selectors = [monitor["spec"].get("namespaceSelector") for monitor in of_kind("PodMonitor", objects)]
    assert selectors == [{"matchNames": ["a", "123"]}, None, {"matchNames": ["a", "123"]}]


def test_monitors_and_alerts_need_their_crds_and_can_be_turned_off():
    kinds = {"PodMonitor", "PrometheusRule", "ConfigMap"}
    off = {"monitoring": {part: {"enabled": False} for part in ("podMonitors", "alerts", "dashboards")}}
    assert kinds & {item["kind"] for item in render({}, *MONITORING)} == kinds
    assert kinds & {item["kind"] for item in render()} == {"ConfigMap"}
    assert kinds & {item["kind"] for item in render(off, *MONITORING)} == set()


def test_the_rule_and_the_config_maps_hold_the_shipped_files():
    objects = render({}, *MONITORING)
    assert of_kind("PrometheusRule", objects)[0]["spec"] == yaml.safe_load(
        (CHART / "alerts.yaml").read_text()
    )
    held = {
        name: json.loads(text)
        for item in of_kind("ConfigMap", objects)
        for name, text in item["data"].items()
    }
    assert held == {f"lorakeet-{path.name}": json.loads(path.read_text()) for path in FOLDER.iterdir()}


def test_an_alert_can_be_changed_or_dropped_by_name_and_the_others_stay():
    def rules(alerts):
        (rule,) = of_kind("PrometheusRule", render({"monitoring": {"alerts": alerts}}, *MONITORING))
        return {each["alert"]: each for each in rule["spec"]["groups"][0]["rules"]}

    slow = {"threshold": 0.5, "for": "1m", "labels": {"team": "search"}, "annotations": {"a": "{{ $value }}"}}
    overrides = {"LorakeetFirstTokenSlow": slow, "LorakeetCPUThrottled": {"enabled": False}}
    changed, expected = rules({"ruleLabels": {"team": "ml"}, "overrides": overrides}), rules({})
    del expected["LorakeetCPUThrottled"]
    for rule in expected.values():
        rule["labels"]["team"] = "ml"
    rule = expected["LorakeetFirstTokenSlow"]
    rule |= {"for": "1m", "expr": rule["expr"].replace("> 5\n", "> 0.5")}
    rule["labels"] |= slow["labels"]
    rule["annotations"] |= slow["annotations"]
    assert changed == expected


def test_relabelings_reach_every_monitor():
    rules = {
        "relabelings": [{"targetLabel": "cluster", "replacement": "${1}: eu"}],
        "metricRelabelings": [{"action": "labeldrop", "regex": "track"}],
    }
    monitors = of_kind("PodMonitor", render({"monitoring": {"podMonitors": rules}}, *MONITORING))
    assert [rules.items() <= each["spec"]["podMetricsEndpoints"][0].items() for each in monitors] == [
        True
    ] * 3


def test_common_labels_reach_every_object_and_change_no_selector():
    labels = {"team": "1", "app.kubernetes.io/name": "other", "app.kubernetes.io/component": "other"}
    objects = render({"commonLabels": labels}, *MONITORING)
    operator = of_kind("Deployment", objects)[0]["spec"]
    assert {item["metadata"]["labels"]["team"] for item in [*objects, operator["template"]]} == {"1"}
    assert operator["selector"] == of_kind("Deployment", render())[0]["spec"]["selector"]
    assert operator["selector"]["matchLabels"].items() <= operator["template"]["metadata"]["labels"].items()


def test_a_copy_without_symlinks_works_as_a_subchart(tmp_path):
    def symlinks(folder, names):
        return [name for name in names if (ROOT / folder / name).is_symlink()]

    shutil.copytree(CHART, tmp_path / "charts/lorakeet", ignore=symlinks)
    dependency = {"name": "lorakeet", "version": "*", "alias": "lora", "condition": "lora.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    objects = render({"global": {"a": "b"}, "lora": {"enabled": True}}, *MONITORING, chart=tmp_path)
    assert len(of_kind("CustomResourceDefinition", objects)) == 2
    assert objects == render({}, *MONITORING)


def test_the_dashboards_are_what_make_generate_writes():
    assert {path: path.read_text() for path in FOLDER.iterdir()} == files()


def test_the_manual_has_every_value():
    manual = (ROOT / "docs/install.md").read_text()
    assert [name for name in settings() if f"`{name}`" not in manual] == []


def test_a_key_left_blank_is_the_same_as_its_empty_default():
    blanks = [f"--set={name}=null" for name, default in settings().items() if not default]
    assert render({}, *MONITORING, *blanks) == render({}, *MONITORING)


@pytest.mark.parametrize("release", ["r" * 53, "1", "a.b"])
def test_any_release_name_gives_a_valid_service_name(release):
    name = of_kind("Service", render(release=release))[0]["metadata"]["name"]
    assert len(name) <= 63 and name[0].isalpha() and "." not in name


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"watchNamespace": ["a"]}, "watchNamespace"),
        ({"watchNamespaces": "a,b"}, "watchNamespaces"),
        ({"image": {"pullPolicy": "always"}}, "pullPolicy"),
        ({"image": {"registry": "https://example.com"}}, "registry"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"monitoring": None}, "missing property 'monitoring'"),
        ({"crds": {"install": None}}, "missing property 'install'"),
        ({"monitoring": {"alerts": {"overrides": {"Typo": {}}}}}, "names Typo, which is no alert"),
        ({"monitoring": {"alerts": {"overrides": {"LorakeetRollStuck": {"threshold": 1}}}}}, "no threshold"),
        (
            {"monitoring": {"alerts": {"overrides": {"LorakeetRollStuck": {"for": 5}}}}},
            "LorakeetRollStuck/for",
        ),
    ],
)
def test_a_mistyped_value_is_refused_by_name(values, named):
    with pytest.raises(ToolError, match=named):
        render(values)
