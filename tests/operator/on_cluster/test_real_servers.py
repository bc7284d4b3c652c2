"""The main paths with `lorakeet serve` itself, on a tiny model."""

import shutil

import pytest
import torch

from lorakeet_operator import kinds
from tests.operator.tenant import GATEWAY, Tenant, adapter, deployment, manifest, total
from tests.support import tiny
from tests.support.cluster import condition, wait_for

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def tenant(cluster, tiny_model, tiny_adapters):
    tenant = Tenant(cluster)
    for name, folder in (tiny_adapters | {"model": tiny_model}).items():
        shutil.copytree(folder, tenant.files / name)
    tenant.apply(
        manifest(kinds.SECRET, "keys", stringData={"one": "a-key"}),
        deployment(image=None, routing=GATEWAY, apiKeysSecretRef={"name": "keys"}, cpu="1"),
        adapter("small"),
    )
    tenant.http.headers["Authorization"] = "Bearer a-key"
    tenant.deployment()
    yield tenant
    tenant.close()


def assert_answers_as(tenant, name, model, folder):
    answer = tenant.ask(name, prompt=PROMPT, logprobs=0).raise_for_status().json()
    expected = torch.max(tiny.reference_logprobs(model, folder, PROMPT)[-1]).item()
    assert answer["choices"][0]["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=1e-3)]


def test_the_base_and_its_adapters_answer_as_peft_does(tenant, tiny_model, tiny_adapters):
    tenant.apply(adapter("large", servedName="acme/large"))
    tenant.kubectl(
        "wait", "--for=condition=Ready", "loraadapter/large", "loraadapter/small", "--timeout=120s"
    )
    assert_answers_as(tenant, "acme/large", tiny_model, tiny_adapters["large"])
    assert_answers_as(tenant, "small", tiny_model, tiny_adapters["small"])
    assert_answers_as(tenant, "base", tiny_model, None)
    tenant.adapter("large", rank=27, warmReplicas=1, revision=tenant.revision("acme/large"))


def test_the_pod_runs_with_the_threads_that_the_status_gives(tenant):
    tenant.deployment(cpu={"limit": "1", "threadsPerRank": 1})
    metrics = tenant.http.get(f"{tenant.address(tenant.pods()[0])}/metrics").text
    assert 'lorakeet_threads{pool="intra_op"} 1' in metrics


def test_inference_needs_a_key_and_admin_routes_their_token(tenant):
    assert tenant.http.get(f"{tenant.url()}/v1/models", headers={"Authorization": ""}).status_code == 401
    assert tenant.http.get(f"{tenant.address(tenant.pods()[0])}/admin/report").status_code == 401
    assert tenant.http.get(f"{tenant.url()}/admin/report").status_code == 404


def test_an_adapter_of_another_model_is_refused_with_the_reason(tenant, tmp_path):
    tiny.save_adapter(tenant.files / "alien", tiny.save_model(tmp_path, hidden_size=48))
    tenant.apply(adapter("alien"))
    assert "48" in condition(tenant.adapter("alien", "InvalidAdapter"))["message"]
    assert tenant.ask("alien").status_code == 404


def test_a_canary_takes_its_share_and_is_promoted_with_the_bytes_that_were_tried(tenant, tiny_adapters):
    shutil.copytree(tiny_adapters["partial"], tenant.files / "next")
    tenant.apply(adapter("tried", "pvc://files/large", canary={"source": "pvc://files/next", "percent": 50}))
    body = tenant.adapter("tried", canaryPercent=50)
    status = body["status"]
    assert f"{status['canary']['revision']}, answers 50%" in condition(body)["message"]
    assert "50" in tenant.kubectl("get", "lora", "tried").split()
    headers = [tenant.ask("tried").headers for _ in range(40)]
    assert {(each["x-lorakeet-track"], each["x-lorakeet-revision"]) for each in headers} == {
        (track, status[track]["revision"]) for track in ("stable", "canary")
    }
    metrics = tenant.http.get(f"{tenant.address(tenant.pods()[0])}/metrics").text
    counted = total(metrics, "lorakeet_requests_total", adapter="tried", track="canary")
    assert counted == sum(each["x-lorakeet-track"] == "canary" for each in headers)

    shutil.copytree(tiny_adapters["small"], tenant.files / "next", dirs_exist_ok=True)
    with tenant.traffic("tried", tokens=8, stream=True) as outcomes:
        tenant.apply(adapter("tried", "pvc://files/next"))
        assert "canary" not in tenant.adapter("tried", revision=status["canary"]["revision"])["status"]
        assert {tenant.revision("tried") for _ in range(10)} == {status["canary"]["revision"]}
    assert set(outcomes) == {200}


def test_a_restarted_container_serves_its_adapters_again(tenant, tiny_model, tiny_adapters):
    (pod,) = tenant.pods()
    tenant.adapter("small")
    tenant.cluster.kill_container(pod, tenant.namespace)
    tenant.adapter("small", "DeploymentNotReady")
    tenant.adapter("small", warmReplicas=1, pods=[pod])
    assert_answers_as(tenant, "small", tiny_model, tiny_adapters["small"])


def test_an_overwritten_source_changes_no_answer(tenant, tiny_model, tiny_adapters):
    pinned = tenant.adapter("small")["status"]["revision"]
    tiny.save_adapter(tenant.files / "small", tiny_model, rank=2, seed=99)
    (old,) = tenant.pods()
    with tenant.traffic("small", clients=1, tokens=8, stream=True) as outcomes:
        tenant.kubectl("rollout", "restart", "deployment/base")
        wait_for(lambda: tenant.get(kinds.POD, old) is None, timeout=240)
    assert set(outcomes) == {200}
    tenant.adapter("small", revision=pinned, pods=tenant.pods())
    assert_answers_as(tenant, "small", tiny_model, tiny_adapters["small"])

    # With no peer left to copy from, the pod says that it cannot.
    tenant.kubectl("scale", "infd/base", "--replicas=0")
    wait_for(lambda: len(tenant.every(kinds.POD)) == 1)
    tenant.kubectl("scale", "infd/base", "--replicas=1")
    assert "lorakeet.dev/refresh" in condition(tenant.adapter("small", "RevisionLost"))["message"]
    assert tenant.ask("small").status_code == 503
    tenant.kubectl("annotate", "lora", "small", "lorakeet.dev/refresh=now")
    tenant.adapter("small", rank=2)
    assert_answers_as(tenant, "small", tiny_model, tenant.files / "small")


def test_an_overwritten_base_model_is_not_served_by_a_new_pod(tenant, tiny_model):
    pinned = tenant.deployment()["status"]["modelRevision"]
    tenant.adapter("small")
    (tenant.files / "model" / "model.safetensors").unlink()
    tiny.save_model(tenant.files / "model", seed=99)
    tenant.kubectl("rollout", "restart", "deployment/base")
    body = tenant.deployment("ContainerFailed", modelRevision=pinned, readyReplicas=1)
    assert "pinned" in condition(body, "Progressing")["message"]
    assert_answers_as(tenant, "base", tiny_model, None)

    tenant.kubectl("annotate", "infd", "base", "lorakeet.dev/refresh=now")
    tenant.until(kinds.INFERENCE_DEPLOYMENT, "base", lambda body: body["status"]["modelRevision"] != pinned)
    tenant.deployment()
    wait_for(lambda: len(tenant.every(kinds.POD)) == 2)
    assert_answers_as(tenant, "base", tenant.files / "model", None)
    assert pinned in tenant.event("small", "BaseModelChanged")["message"]


def test_a_base_is_refused_by_its_config_alone_if_an_adapter_does_not_fit(tenant, tmp_path):
    (tenant.files / "wider").mkdir()
    shutil.copy(tiny.save_model(tmp_path, hidden_size=48) / "config.json", tenant.files / "wider")
    pods, model = tenant.pods(), {"model": {"source": "pvc://files/wider"}}
    tenant.patch(kinds.INFERENCE_DEPLOYMENT, "base", spec=model)
    tenant.deployment("IncompatibleAdapters")
    assert "48" in tenant.event("small", "IncompatibleWithNewBase")["message"]

    tiny.save_adapter(tenant.files / "retrained", tmp_path)
    tenant.apply(adapter("small", "pvc://files/retrained"), adapter("late", "pvc://files/partial"))
    tenant.adapter("small", "WaitingForNewBase")
    tenant.adapter("late")

    tenant.patch(kinds.INFERENCE_DEPLOYMENT, "base", spec={"model": {"source": "pvc://files/typo"}})
    assert "typo" in condition(tenant.deployment("NewBaseUnusable"), "Progressing")["message"]
    assert (tenant.pods(), tenant.ask("small").status_code) == (pods, 200)


def test_a_followed_source_is_taken_up_and_a_pin_holds_the_bytes(tenant, tiny_model):
    tiny.save_adapter(tenant.files / "followed", tiny_model, rank=3, seed=5)
    tenant.apply(adapter("followed", refreshSeconds=1))
    first = tenant.adapter("followed", rank=3)["status"]["revision"]
    tiny.save_adapter(tenant.files / "followed", tiny_model, rank=5, seed=6)
    assert tenant.adapter("followed", rank=5)["status"]["history"][0]["revision"] == first

    tenant.apply(adapter("followed", revision=first))
    tenant.adapter("followed", "RevisionMismatch")
    wait_for(lambda: tenant.ask("followed").status_code == 404)
