"""What the API server refuses at `kubectl apply`, and what it says."""

import pytest

from lorakeet_operator import kinds
from tests.operator.tenant import Tenant, adapter, deployment

SOURCE_FORMS = "write hf://ORG/REPO"


@pytest.fixture(scope="module")
def submit(cluster):
    tenant = Tenant(cluster)
    yield lambda body: tenant.api.post(
        kinds.BY_NAME[body["kind"]].path(tenant.namespace), json=body, params={"dryRun": "All"}
    )
    tenant.close()


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (adapter("a", "https://huggingface.co/acme/pirate"), SOURCE_FORMS),
        (adapter("a", "hf://pirate"), SOURCE_FORMS),
        (adapter("a", "/etc"), SOURCE_FORMS),
        (adapter("a", "oci://user:password@ghcr.io/acme/sql"), SOURCE_FORMS),
        (adapter("a", "oci://sql:v3"), SOURCE_FORMS),
        (adapter("a", "s3://key:secret@bucket/x"), SOURCE_FORMS),
        (adapter("a", "s3://bucket/x\n"), SOURCE_FORMS),
        (adapter("a", "pvc://../x"), SOURCE_FORMS),
        (adapter("a", "pvc://files/../other"), "without '..'"),
        (adapter("a", "pvc://files/x/.."), "without '..'"),
        (adapter("a", canary={"source": "pvc://files/../x", "percent": 5}), "without '..'"),
        (adapter("a", canary={"source": "pvc://files/x", "percent": 101}), "less than or equal to 100"),
        (adapter("a", servedName="a,b"), "write letters, digits"),
        (adapter("a", on="other/base"), "write an object's name"),
        (adapter("a", warmReplicas=-1), "greater than or equal to 0"),
        (deployment(model={"source": "meta-llama/Llama-3.1-8B"}), SOURCE_FORMS),
        (deployment(model={"source": "s3://a/b", "servedNames": ["--api-key"]}), "start with a letter"),
        (deployment(model=None), "spec.model: Required"),
        (deployment(gpus=4, tensorParallel=2), "tensorParallel equal to gpus"),
        (deployment(gpus=None, tensorParallel=2), "tensorParallel equal to gpus"),
        (deployment(replicas=2, autoscaling={"maxReplicas": 3}), "replicas or autoscaling, not both"),
        (deployment(autoscaling={"minReplicas": 4, "maxReplicas": 3}), "at most maxReplicas"),
        (deployment(autoscaling={"minReplicas": 0, "maxReplicas": 3}), "only the gateway can wake"),
        (deployment(routing={"mode": "InferencePool"}), "write endpointPicker"),
        (deployment(gpus=1, gpuResource="gpu"), "such as nvidia.com/gpu"),
        (deployment(cpu="two"), "write a quantity above zero"),
        (deployment(cpu=0), "write a quantity above zero"),
        (deployment(cpu="-1"), "write a quantity above zero"),
        (deployment(cpu="2Gi"), "write a quantity above zero"),
        (deployment(cpu="1", cpuRequest="1500m"), "at most cpu"),
        (deployment(model={"source": "hf://a/b", "quantization": "awq"}), 'supported values: "fp8"'),
        (deployment(memory="4GB"), "such as 512Mi"),
        (deployment(memory="512m"), "such as 512Mi"),
        (deployment(adapters={"disk": "lots"}), "such as 512Mi"),
        (
            deployment(tenants=[{"name": "a"}, {"name": "a"}]),
            'spec.tenants[1]: Duplicate value: {"name":"a"}',
        ),
        (deployment(tenants=[{"name": "a"}, {"name": "a/b"}]), "spec.tenants[1].name"),
        (deployment(tenants=[{"name": "a", "namespaces": ["*"]}]), "spec.tenants[0].namespaces[0]"),
        (deployment(tenants=[{"name": "a", "weight": 0}]), "spec.tenants[0].weight"),
        (deployment(tenants=[{"name": "a", "limits": {"adapters": -1}}]), "spec.tenants[0].limits.adapters"),
        (adapter("a", revision="main"), "lorakeet adapter check"),
        (
            adapter("a", revision=f"blake3:{'0' * 64}", refreshSeconds=60),
            "revision or refreshSeconds, not both",
        ),
        (adapter("a", sharedWith=["Support"]), "spec.sharedWith[0]"),
        (adapter("a", deploymentRef={"name": "base", "namespace": ""}), "spec.deploymentRef.namespace"),
        (deployment("llama-3.1"), "a Service takes this name"),
        (deployment("8b"), "a Service takes this name"),
        (deployment("a" * 64), "a Service takes this name"),
    ],
)
def test_a_mistake_is_refused_with_what_to_write(submit, body, advice):
    answer = submit(body)
    assert answer.status_code == 422
    assert advice in answer.json()["message"]


@pytest.mark.parametrize(
    "body",
    [
        adapter("a", "hf://acme/pirate@refs/pr/4/checkpoint-500", servedName="acme/pirate:v1.2"),
        adapter("a", "s3://bucket/runs/a..b/with space/ünï/"),
        adapter("a", "gs://my_bucket"),
        adapter("a", "az://container/sql"),
        adapter("a", "oci://registry.example.com:5000/adapters/sql:v3/checkpoint-5"),
        adapter("a", f"oci://ghcr.io/acme/sql@sha256:{'0' * 64}"),
        adapter("a", deploymentRef={"name": "base", "namespace": "serving"}, sharedWith=["support", "*"]),
        deployment(tenants=[{"name": "a", "weight": 0.5, "limits": {"tokensPerMinute": 10**10}}]),
        deployment(gpus=0, tensorParallel=4),
        deployment(gpus=1, gpuResource="nvidia.com/mig-3g.40gb"),
        deployment(cpu=2, cpuRequest="500m", memory="1.5Gi"),
        deployment(cpu="0.5", memory=4294967296),
        deployment(routing=None, autoscaling={"minReplicas": 0, "maxReplicas": 1}, networkPolicy={}),
    ],
)
def test_what_users_write_is_accepted(submit, body):
    answer = submit(body)
    assert answer.status_code == 201, answer.text
