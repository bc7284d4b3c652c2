"""The objects that a deployment owns, its rolls, and what its status says of pods that do not run."""

import json
from pathlib import Path

import yaml

from lorakeet_operator import kinds
from tests.operator.on_cluster.side_by_side import side_by_side
from tests.operator.tenant import GATEWAY, adapter, deployment, manifest
from tests.support.cluster import condition, wait_for


@side_by_side
def test_manual_edits_are_reverted(tenant):
    tenant.apply(deployment(networkPolicy={}))
    tenant.deployment()
    owned = (kinds.DEPLOYMENT, kinds.SERVICE, kinds.DISRUPTION_BUDGET, kinds.NETWORK_POLICY)

    def specs():
        return [tenant.get(kind)["spec"] for kind in owned]

    original, catalog = specs(), tenant.get(kinds.SECRET, "base-lorakeet-catalog")["data"]
    tenant.patch(
        kinds.SERVICE, "base", spec={"selector": {"added": "x"}}, metadata={"annotations": {"a": "b"}}
    )
    tenant.patch(kinds.DISRUPTION_BUDGET, "base", spec={"maxUnavailable": 0}, metadata={"labels": None})
    tenant.delete(kinds.NETWORK_POLICY, "base")
    tenant.delete(kinds.SECRET, "base-lorakeet-catalog")
    wait_for(lambda: tenant.get(kinds.SECRET, "base-lorakeet-catalog")["data"] == catalog)
    tenant.kubectl("set", "env", "deployment/base", "ADDED=1")
    tenant.kubectl("scale", "deployment/base", "--replicas=2")
    wait_for(lambda: specs() == original)
    assert tenant.get(kinds.SERVICE)["metadata"]["annotations"] == {"a": "b"}

    tenant.apply(deployment())
    wait_for(lambda: tenant.get(kinds.NETWORK_POLICY) is None)


@side_by_side
def test_an_object_of_the_same_name_is_left_alone(tenant):
    tenant.apply(manifest(kinds.SERVICE, "base", spec={"selector": {"app": "mine"}, "ports": [{"port": 80}]}))
    tenant.apply(deployment())
    assert "url" not in tenant.deployment("NameTaken", of="Ready")["status"]
    assert tenant.get(kinds.SERVICE)["spec"]["selector"] == {"app": "mine"}
    tenant.delete(kinds.SERVICE, "base")
    tenant.deployment(url=f"http://base.{tenant.namespace}.svc:8000")


@side_by_side
def test_a_pod_that_cannot_run_shows_its_cause(tenant):
    tenant.save("broken", refuse="the architecture Mamba is not supported")
    privileged = {"spec": {"containers": [{"name": "server", "securityContext": {"runAsNonRoot": False}}]}}
    cases = {
        "gpu": ({"gpus": 1}, "Unschedulable", "Insufficient nvidia.com/gpu"),
        "claim": ({"adapters": {"claims": ["absent"]}}, "Unschedulable", '"absent" not found'),
        "image": ({"image": "registry.invalid/server"}, "ImagePullFailed", "registry.invalid/server"),
        "model": ({"model": {"source": "pvc://files/broken"}}, "ContainerFailed", "Mamba is not supported"),
        "secret": ({"apiKeysSecretRef": {"name": "keys"}}, "PodCannotStart", "keys"),
        "policy": ({"podTemplate": privileged}, "PodRefused", "violates PodSecurity"),
        "typo": ({"podTemplate": {"spec": {"tolerashuns": []}}}, "Refused", "tolerashuns"),
        "shape": ({"podTemplate": {"spec": {"containers": "server"}}}, "InvalidSpec", "must be a list"),
    }
    tenant.apply(*(deployment(name, **spec) for name, (spec, _, _) in cases.items()))
    for name, (_, reason, words) in cases.items():
        ready = condition(tenant.deployment(reason, name, of="Ready"))
        assert (ready["status"], words in ready["message"]) == ("False", True), ready
        assert tenant.event(name, reason)["type"] == "Warning"

    # A real kubelet says what a starting pod waits for only in an event.
    pod = tenant.get(kinds.POD, tenant.pods(name="secret")[0])["metadata"]
    about = {"kind": "Pod"} | {key: pod[key] for key in ("namespace", "name", "uid")}
    tenant.apply(manifest(kinds.EVENT, "mount", involvedObject=about, type="Warning", message="SetUp failed"))
    tenant.until(
        kinds.INFERENCE_DEPLOYMENT, "secret", lambda body: "SetUp failed" in condition(body)["message"]
    )
    tenant.apply(manifest(kinds.SECRET, "keys", stringData={"one": "key"}))
    tenant.deployment(name="secret")


@side_by_side
def test_pods_that_are_evicted_as_they_download_say_so_until_they_have_room(tenant):
    mount = {"name": "cache", "mountPath": "/download"}
    script = "head -c 2000000 /dev/zero > /download/model; exec sleep 600"
    download = {"name": "download", "image": "sh", "command": ["sh", "-c", script], "volumeMounts": [mount]}
    download["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    server = {"name": "server", "resources": {"limits": {"ephemeral-storage": "1Mi"}}}
    tenant.apply(deployment(podTemplate={"spec": {"initContainers": [download], "containers": [server]}}))
    assert "spec.ephemeralStorage" in condition(tenant.deployment("Evicted", of="Ready"))["message"]
    tenant.apply(deployment())
    tenant.deployment()


@side_by_side
def test_a_roll_and_a_scale_down_fail_no_request(tenant):
    tenant.save("a")
    tenant.apply(deployment(replicas=2, routing=GATEWAY), adapter("a"))
    tenant.deployment()
    tenant.adapter("a")
    assert tenant.get(kinds.SERVICE)["spec"]["selector"]["app.kubernetes.io/component"] == "gateway"
    old = {*tenant.pods(), *tenant.pods("gateway")}
    # The long requests outlast a pod's preStop sleep, so they pass only if it drains.
    with tenant.traffic("a") as short, tenant.traffic("base", tokens=700) as long:
        tenant.apply(deployment(replicas=2, routing=GATEWAY, drainSeconds=60))
        tenant.deployment()
        assert old.isdisjoint(tenant.pods() + tenant.pods("gateway"))
        tenant.kubectl("scale", "infd/base", "--replicas=1")
        wait_for(lambda: len(tenant.every(kinds.POD)) == 2)
    assert set(short) == set(long) == {200}

    scale = tenant.api.get(kinds.INFERENCE_DEPLOYMENT.path(tenant.namespace, "base") + "/scale").json()
    selected = tenant.every(kinds.POD, labelSelector=scale["status"]["selector"])
    assert [pod["metadata"]["name"] for pod in selected] == tenant.pods()
    assert scale["status"]["replicas"] == 1
    tenant.adapter("a", warmReplicas=1, pods=tenant.pods())


@side_by_side
def test_a_roll_works_with_no_spare_gpu(tenant):
    gpu = {"example.com/gpu": "1"}
    status = {"status": {"capacity": gpu, "allocatable": gpu}}
    headers = {"Content-Type": "application/merge-patch+json"}
    tenant.api.patch("/api/v1/nodes/local/status", json=status, headers=headers).raise_for_status()
    tenant.apply(deployment(gpus=1, gpuResource="example.com/gpu"))
    tenant.deployment()
    old = tenant.pods()
    tenant.apply(deployment(gpus=1, gpuResource="example.com/gpu", memory="1Gi"))
    tenant.deployment(readyReplicas=1)
    assert tenant.pods() != old


@side_by_side
def test_an_inference_pool_stands_in_place_of_the_gateway(tenant):
    tenant.apply(deployment(routing=GATEWAY))
    tenant.deployment()
    tenant.apply(deployment(routing={"mode": "InferencePool", "endpointPicker": {"name": "picker"}}))
    tenant.deployment("InferencePoolMissing", of="Ready")
    tenant.apply(yaml.safe_load((Path(__file__).parent / "inferencepools.yaml").read_text()))
    tenant.deployment()
    pool = tenant.get(kinds.INFERENCE_POOL)["spec"]
    selector = ",".join(f"{key}={value}" for key, value in pool["selector"]["matchLabels"].items())
    assert [
        pod["metadata"]["name"] for pod in tenant.every(kinds.POD, labelSelector=selector)
    ] == tenant.pods()
    assert pool["targetPorts"] == [{"number": 8000}]
    assert pool["endpointPickerRef"].items() >= {"name": "picker", "port": {"number": 9002}}.items()
    assert tenant.get(kinds.DEPLOYMENT, "base-gateway") is None
    assert tenant.ask("base").status_code == 200

    tenant.apply(deployment())
    wait_for(lambda: tenant.get(kinds.INFERENCE_POOL) is None)


@side_by_side
def test_sustained_throttling_says_which_field_to_change(tenant):
    (tenant.files / "model" / "throttled").touch()
    tenant.apply(deployment(cpu="1500m"))
    body = tenant.deployment("LimitTooLow", of="CPUThrottled", cpu={"limit": "1500m", "threadsPerRank": 1})
    assert condition(body, "CPUThrottled")["status"] == "True"
    assert "Raise spec.cpu" in tenant.event("base", "LimitTooLow")["message"]


@side_by_side
def test_a_ready_pod_that_refuses_the_operator_is_named(tenant):
    tenant.save("a")
    tenant.apply(deployment())
    tenant.deployment()
    (tenant.files / "model" / "deaf").touch()
    tenant.apply(adapter("a"))
    body = tenant.deployment("PodUnreachable")
    assert tenant.pods()[0] in condition(body, "Progressing")["message"]
    assert condition(body)["status"] == "True"
    assert condition(tenant.get(kinds.ADAPTER, "a"))["status"] == "False"

    (tenant.files / "model" / "deaf").unlink()
    tenant.deployment()
    tenant.adapter("a")


@side_by_side
def test_a_resource_that_is_made_anew_inherits_no_pin(tenant):
    tenant.apply(deployment())
    tenant.deployment()
    # A finalizer stands for a garbage collector that is behind.
    tenant.patch(kinds.SECRET, "base-lorakeet-catalog", metadata={"finalizers": ["example.com/late"]})
    overwritten = tenant.save("model", overwritten=True)
    tenant.delete(kinds.INFERENCE_DEPLOYMENT, "base")
    tenant.apply(deployment())
    tenant.deployment("NameTaken", of="Ready")
    tenant.patch(kinds.SECRET, "base-lorakeet-catalog", metadata={"finalizers": None})
    tenant.deployment(modelRevision=overwritten)


@side_by_side
def test_a_template_nested_thousands_deep_harms_no_other_resource(tenant):
    text = json.dumps(deployment("deep", podTemplate={"spec": {"affinity": "NESTED"}}))
    text = text.replace('"NESTED"', '{"a":' * 9900 + "1" + "}" * 9900)
    path, headers = kinds.INFERENCE_DEPLOYMENT.path(tenant.namespace), {"Content-Type": "application/json"}
    tenant.api.post(path, content=text, headers=headers).raise_for_status()
    tenant.apply(deployment())
    tenant.deployment()
    assert "nested" in tenant.event("deep", "InvalidSpec")["message"]
