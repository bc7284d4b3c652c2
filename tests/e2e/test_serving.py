"""One deployment's life under a real kubelet. Each test but the last leaves it serving."""

import json

import pytest

from tests.e2e import user
from tests.operator.tenant import adapter, keys
from tests.support.cluster import condition


@pytest.fixture(scope="module", autouse=True)
def serving(no_deployment_left):
    user.install()
    user.serve()


def resize(pod, cpu):
    change = {"spec": {"containers": [{"name": "server", "resources": {"limits": {"cpu": cpu}}}]}}
    user.kubectl("patch", "pod", pod, "--subresource=resize", f"--patch={json.dumps(change)}")


def restarts(pod):
    return user.get("pod", pod)["status"]["containerStatuses"][0]["restartCount"]


def test_helm_test_passes():
    assert "Succeeded" in user.helm("test", user.RELEASE)


def test_an_applied_adapter_answers_at_the_dns_name_as_peft_does(tiny_model, tiny_adapters):
    user.apply(adapter("large"))
    user.until("lora/large", "Ready", "Served")
    assert user.get("infd/base")["status"]["url"] == f"http://base.{user.NAMESPACE}.svc:8000"
    assert user.get("service/base")["spec"]["selector"]["app.kubernetes.io/component"] == "gateway"
    user.assert_answers_as("large", tiny_model, tiny_adapters["large"])
    user.assert_answers_as("base", tiny_model, None)


def test_weights_that_only_their_owner_may_read_are_named_and_then_served():
    user.kubectl("exec", "client", "--", "chmod", "600", "/files/partial/adapter_model.safetensors")
    user.apply(adapter("partial"))
    refused = user.until("lora/partial", "Ready", "SourceDenied")
    assert "mode 0600 and belongs to user 1000" in condition(refused)["message"]
    user.kubectl("exec", "client", "--", "chmod", "-R", "a+rX", "/files/partial")
    user.until("lora/partial", "Ready", "Served")


def test_the_server_reads_its_cgroup_and_follows_a_resize():
    pod = user.server()
    assert user.kubectl("exec", pod, "--", "cat", "/sys/fs/cgroup/cpu.max").split() == ["150000", "100000"]
    assert user.get("infd/base")["status"]["cpu"] == {"limit": "1500m", "threadsPerRank": 1}
    assert user.metric(pod, "lorakeet_cpu_limit_cores") == 1.5
    assert user.metric(pod, "lorakeet_threads", pool="intra_op") == 1

    resize(pod, "2")
    user.eventually(lambda: user.metric(pod, "lorakeet_threads", pool="intra_op") == 2, "a second thread")
    assert (user.ask("small")["status"], restarts(pod)) == (200, 0)
    resize(pod, "1500m")


def test_a_throttled_pod_is_reported_until_its_limit_is_raised(tmp_path):
    pod = user.server()
    resize(pod, "300m")
    with user.traffic("small", tmp_path / "answers", pause=0, tokens=64):
        throttled = condition(user.until("infd/base", "CPUThrottled", "LimitTooLow"), "CPUThrottled")
        resize(pod, "1500m")
    assert (throttled["status"], "limit of 0.3" in throttled["message"]) == ("True", True)
    user.until("infd/base", "CPUThrottled", "WithinLimit")


def test_an_edit_to_the_keys_reaches_the_running_pod():
    pod = user.server()
    assert user.ask("small", "second-key")["status"] == 401
    user.apply(keys("keys", user.KEY, "second-key"))
    user.eventually(lambda: user.ask("small", "second-key")["status"] == 200, "the new key to count")
    user.apply(keys("keys", user.KEY))
    user.eventually(lambda: user.ask("small", "second-key")["status"] == 401, "its removal to count")
    assert (user.server(), restarts(pod)) == (pod, 0)


def test_a_roll_that_runs_out_of_memory_says_so_and_its_repair_fails_no_request(tmp_path):
    old = user.server()
    with user.traffic("small", tmp_path / "answers"):
        user.patch(memory="32Mi")
        body = user.until("infd/base", "Progressing", "OutOfMemory")
        assert "spec.memory" in condition(body, "Progressing")["message"]
        assert [condition(body, kind)["status"] for kind in ("Ready", "Stalled")] == ["True", "True"]

        user.patch(memory="1536Mi")
        user.until("infd/base", "Progressing", "Complete")
        assert user.server() != old


def test_an_eviction_for_disk_is_named_and_takes_the_adapters_out_of_service():
    pod = user.server()
    user.kubectl("exec", pod, "--", "fallocate", "--length=128M", "/var/cache/lorakeet/filler")
    body = user.until("infd/base", "Progressing", "Evicted")
    assert user.get("pod", pod)["status"]["reason"] == "Evicted"
    assert (condition(body)["status"], pod in condition(body)["message"]) == ("False", True)
    user.until("lora/small", "Ready", "DeploymentNotReady")
