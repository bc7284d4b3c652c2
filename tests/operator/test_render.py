import json

import pytest

from lorakeet.cli import build_parser
from lorakeet_operator.render.merge import InvalidSpecError
from lorakeet_operator.render.server import server_template
from lorakeet_operator.render.workload import WorkloadState, render
from lorakeet_operator.resources import names
from tests.operator.objects import SETTINGS, deployment


def pod(**spec):
    return server_template(deployment(**spec), SETTINGS)[0]


def container(**spec):
    return pod(**spec)["spec"]["containers"][0]


def environment(container):
    return {item["name"]: item.get("value") for item in container["env"]}


def with_container(**fields):
    return {"spec": {"containers": [{"name": "server"} | fields]}}


def objects(state, **spec):
    return {
        (one["kind"], one["metadata"]["name"]): one
        for one in render(deployment(**spec), SETTINGS, state).objects
    }


@pytest.mark.parametrize(
    ("spec", "request_", "limit", "threads"),
    [
        ({"gpus": 0}, "2", "2", "2"),
        ({}, "3", "3", "2"),
        ({"gpus": 4}, "9", "9", "2"),
        ({"gpus": 0, "tensorParallel": 2}, "4", "4", "2"),
        ({"gpus": 4, "cpu": 16}, "16", "16", "3"),
        ({"cpu": "500m"}, "500m", "500m", "1"),
        ({"cpu": "2.5", "cpuRequest": "1"}, "1", "2.5", "2"),
        ({"cpuRequest": "6"}, "6", "6", "5"),
        ({"cpu": "8", "threads": 3}, "8", "8", "3"),
        ({"cpu": "8", "podTemplate": with_container(resources={"limits": {"cpu": 1}})}, "1", "1", "1"),
        ({"podTemplate": with_container(env=[{"name": "OMP_NUM_THREADS", "value": "7"}])}, "3", "3", "7"),
    ],
)
def test_cpu_and_threads_follow_from_the_merged_pod(spec, request_, limit, threads):
    server = container(**spec)
    assert (server["resources"]["requests"]["cpu"], server["resources"]["limits"]["cpu"]) == (request_, limit)
    assert environment(server)["OMP_NUM_THREADS"] == environment(server)["MKL_NUM_THREADS"] == threads
    assert len(environment(server)) == len(server["env"])


def test_ranks_get_their_gpus_and_shared_memory():
    spec = pod(gpus=4, gpuResource="amd.com/gpu")["spec"]
    (server,) = spec["containers"]
    assert (server["image"], server["resources"]["limits"]["amd.com/gpu"]) == ("cuda", "4")
    assert {"--tensor-parallel-size=4", "--device=cuda"} <= set(server["args"])
    (mount,) = (one for one in server["volumeMounts"] if one["mountPath"] == "/dev/shm")
    assert {"name": mount["name"], "emptyDir": {"medium": "Memory"}} in spec["volumes"]


def test_the_server_takes_every_flag_that_a_spec_can_give():
    arguments = container(
        model={
            "source": "s3://bucket/base",
            "secretRef": {"name": "bucket"},
            "dtype": "float16",
            "quantization": "fp8",
            "maxLength": 8192,
            "servedNames": ["acme/base"],
            "cacheClaim": "models",
        },
        gpus=2,
        threads=3,
        engine={
            "gpuMemoryUtilization": 0.8,
            "maxSequences": 64,
            "kvCacheDtype": "fp8",
            "extraArgs": ["--enforce-eager"],
        },
        adapters={"deviceMemory": "1.5Gi", "hostMemory": "2G", "disk": "4096"},
        apiKeysSecretRef={"name": "keys"},
        drainSeconds=0,
    )["args"]
    expected = {
        "served_model_name": ["base", "acme/base"],
        "dtype": "float16",
        "quantization": "fp8",
        "kv_cache_dtype": "fp8",
        "max_model_len": 8192,
        "tensor_parallel_size": 2,
        "threads": 3,
        "gpu_memory_utilization": 0.8,
        "max_num_seqs": 64,
        "enforce_eager": True,
        "adapter_device_memory": 3 << 29,
        "adapter_host_memory": 2_000_000_000,
        "adapter_disk": 4096,
        "drain_seconds": 0,
    }
    parsed = vars(build_parser().parse_args(["serve", *arguments]))
    assert {name: parsed[name] for name in expected} == expected


def test_a_spec_that_asks_for_no_quantization_gives_flags_that_older_images_know():
    assert [flag for flag in container()["args"] if "quantization" in flag or "kv-cache" in flag] == []


def test_a_template_merges_by_name_and_cannot_change_the_selector():
    template = with_container(
        env=[{"name": "HOME", "value": "/home"}], resources={"limits": {"memory": "1Gi"}}
    )
    template["spec"] |= {"tolerations": [{"key": "gpu"}], "automountServiceAccountToken": True}
    template["spec"]["containers"].insert(0, {"name": "sidecar", "image": "proxy"})
    template["metadata"] = {
        "labels": {names.DEPLOYMENT_LABEL: "other", names.COMPONENT_LABEL: None, "team": "a"}
    }
    merged = pod(podTemplate=template)
    server, sidecar = merged["spec"]["containers"]
    assert (server["command"], sidecar) == (["lorakeet", "serve"], {"name": "sidecar", "image": "proxy"})
    assert environment(server).items() >= {"HOME": "/home", "LORAKEET_HOST": "0.0.0.0"}.items()
    assert server["resources"]["limits"] == {"cpu": "3", "memory": "1Gi", "nvidia.com/gpu": "1"}
    assert (
        merged["spec"].items()
        >= {"tolerations": [{"key": "gpu"}], "automountServiceAccountToken": True}.items()
    )
    assert merged["metadata"]["labels"] == pod()["metadata"]["labels"] | {"team": "a"}


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ({"spec": []}, "spec.podTemplate.spec must be a map"),
        ({"spec": None}, "cannot remove"),
        ({"metadata": {"labels": "a=b"}}, "labels must be a map"),
        ({"spec": {"containers": [{"image": "x"}]}}, "must be a map with a name"),
        (with_container(env={"A": "b"}), "env must be a list"),
        (with_container(args=["--enforce-eager"]), "spec.engine.extraArgs"),
        (with_container(args=None), "cannot replace the args"),
        (with_container(resources={"limits": {"cpu": "lots"}}), "no CPU quantity"),
        (with_container(resources={"limits": {"cpu": "NaN"}}), "no CPU quantity"),
        (with_container(resources={"limits": {"cpu": [1]}}), "no CPU quantity"),
    ],
)
def test_a_template_that_makes_no_pod_names_the_field(template, words):
    with pytest.raises(InvalidSpecError, match=words):
        pod(podTemplate=template)


def test_nesting_has_a_limit_wherever_the_schema_has_none():
    deep = json.loads('{"a": [' * 17 + "]}" * 17)
    for spec, field in (
        ({"podTemplate": deep}, "spec.podTemplate"),
        ({"routing": {"gateway": {"podTemplate": deep}}}, "spec.routing.gateway.podTemplate"),
        ({"networkPolicy": {"from": [deep]}}, "spec.networkPolicy.from"),
    ):
        with pytest.raises(InvalidSpecError, match=f"{field} is nested more than 32 deep"):
            objects(WorkloadState(1, pods_ip="10.0.0.9"), **spec)


def test_a_users_text_is_not_expanded_by_the_kubelet():
    arguments = container(model={"source": "s3://b/$(HOME)"}, engine={"extraArgs": ["--x=$(A)$$"]})["args"]
    assert {"--model=s3://b/$$(HOME)", "--x=$$(A)$$$$"} <= set(arguments)


def test_each_claim_is_one_volume_and_only_the_cache_is_writable():
    model = {"source": "pvc://models/llama", "cacheClaim": "both"}
    volumes = pod(model=model, adapters={"claims": ["both", "models", "tuned"]})["spec"]["volumes"]
    claims = [one["persistentVolumeClaim"] for one in volumes if "persistentVolumeClaim" in one]
    assert sorted((one["claimName"], one.get("readOnly", False)) for one in claims) == [
        ("both", False),
        ("models", True),
        ("tuned", True),
    ]


def test_pods_mount_no_service_account_token():
    made = objects(WorkloadState(1, pods_ip="10.0.0.9"))
    for name in ("base", "base-gateway"):
        assert made["Deployment", name]["spec"]["template"]["spec"]["automountServiceAccountToken"] is False


@pytest.mark.parametrize(("gateway_ready", "component"), [(True, "gateway"), (False, "server")])
def test_the_url_leads_to_the_servers_while_no_gateway_is_ready(gateway_ready, component):
    service = objects(WorkloadState(1, gateway_ready=gateway_ready))["Service", "base"]
    assert service["spec"]["selector"][names.COMPONENT_LABEL] == component


@pytest.mark.parametrize(
    ("strategy", "replace", "surge", "unavailable"),
    [("Auto", False, 1, 0), ("Auto", True, 1, 1), ("Replace", False, 0, 1)],
)
def test_the_update_strategy_sets_max_surge_and_max_unavailable(strategy, replace, surge, unavailable):
    made = objects(WorkloadState(2, replace=replace), updateStrategy=strategy)
    rolling = made["Deployment", "base"]["spec"]["strategy"]["rollingUpdate"]
    assert rolling == {"maxSurge": surge, "maxUnavailable": unavailable}


def test_a_network_policy_lets_in_the_operator_the_pods_and_the_callers():
    caller = {"namespaceSelector": {"matchLabels": {"team": "apps"}}}
    policy = objects(WorkloadState(1), networkPolicy={"from": [caller]})["NetworkPolicy", "base"]["spec"]
    own, operator, *callers = policy["ingress"][0]["from"]
    assert own == {"podSelector": policy["podSelector"]}
    assert operator["namespaceSelector"]["matchLabels"] == {"kubernetes.io/metadata.name": "system"}
    assert callers == [caller]


def test_long_names_that_differ_only_at_the_end_get_different_objects():
    first, second = (names.pods_service("a" * 62 + last) for last in "xy")
    assert first != second
    assert len(first) == 63


@pytest.mark.parametrize(("kind", "volume"), [("ConfigMap", "configMap"), ("Secret", "secret")])
def test_a_ca_bundle_is_mounted_where_the_server_is_told_to_look(kind, volume):
    template, _ = server_template(
        deployment(caBundle={"kind": kind, "name": "ca", "key": "root.pem"}), SETTINGS
    )
    (container,) = template["spec"]["containers"]
    (mount,) = (one for one in container["volumeMounts"] if one["name"] == "ca-bundle")
    (item,) = next(one[volume]["items"] for one in template["spec"]["volumes"] if one["name"] == "ca-bundle")
    assert item["key"] == "root.pem"
    assert {"name": "LORAKEET_CA_BUNDLE", "value": f"{mount['mountPath']}/{item['path']}"} in container["env"]


@pytest.mark.parametrize(
    ("spec", "requests"),
    [
        ({"gpus": 2, "adapters": {"hostMemory": "8Gi"}}, {"memory": "12288Mi"}),
        ({"gpus": 0, "ephemeralStorage": "30Gi"}, {"memory": "1024Mi", "ephemeral-storage": "30Gi"}),
        ({"memory": "512Mi"}, {}),
    ],
)
def test_a_pod_with_no_memory_limit_still_requests_some(spec, requests):
    assert container(cpu="2", **spec)["resources"]["requests"] == requests | {"cpu": "2"}


@pytest.mark.parametrize(("pod_ip", "host"), [("10.0.0.7", "0.0.0.0"), ("fd00::7", "::")])
def test_pods_listen_in_the_clusters_address_family(pod_ip, host):
    template, _ = server_template(deployment(), SETTINGS.model_copy(update={"pod_ip": pod_ip}))
    assert {"name": "LORAKEET_HOST", "value": host} in template["spec"]["containers"][0]["env"]
