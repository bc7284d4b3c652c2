"""The local node does what the other tests take a kubelet to do."""

import os
import signal
from pathlib import Path

import httpx
import pytest

from tests.support.cluster import condition, wait_for

SERVE = 'exec python -m http.server --bind "$LORAKEET_HOST" --directory /data 8000'
PROBE = {"httpGet": {"port": "http", "path": "/"}, "periodSeconds": 1, "failureThreshold": 2}


def pod(name, script, spec=None, **container):
    container = {"name": "main", "image": "any", "command": ["sh", "-c", script]} | container
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 1} | (spec or {}),
    }


def web_pod(name, volume, **container):
    mounts, ports = [{"name": "data", "mountPath": "/data"}], [{"name": "http", "containerPort": 8000}]
    spec = {"volumes": [{"name": "data"} | volume]}
    return pod(name, SERVE, spec, volumeMounts=mounts, ports=ports, readinessProbe=PROBE, **container)


def secret(name, **data):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


def status(cluster, name):
    return cluster.get("pod", name)["status"]["containerStatuses"][0]


def wait_until_ready(cluster, name):
    wait_for(lambda: condition(cluster.get("pod", name))["status"] == "True")


def printed_by(cluster, manifest):
    name = manifest["metadata"]["name"]
    manifest["spec"]["restartPolicy"] = "Never"
    cluster.apply(manifest)
    wait_for(lambda: cluster.get("pod", name)["status"]["phase"] in ("Succeeded", "Failed"))
    return cluster.kubectl("logs", name).strip()


@pytest.fixture(autouse=True)
def no_pods_left(cluster):
    yield
    cluster.kubectl("delete", "pods", "--all", "--wait=false")


def test_a_service_reaches_a_pod_whose_secret_follows_updates_across_an_api_restart(cluster):
    spec = {"selector": {"app": "web"}, "ports": [{"port": 8001, "targetPort": "http"}]}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": spec}
    cluster.apply(service, web_pod("web", {"secret": {"secretName": "page"}}))
    wait_for(lambda: '"page" not found' in status(cluster, "web")["state"]["waiting"]["message"])
    cluster.apply(secret("page", word="one"))
    url = f"{cluster.service_url('web')}/word"
    wait_for(lambda: httpx.get(url).text == "one")

    cluster.stop_api_server()
    assert httpx.get(url).text == "one"
    cluster.start_api_server()
    cluster.apply(secret("page", word="two"))
    wait_for(lambda: httpx.get(url).text == "two")


def test_variables_come_from_secrets_and_the_pod_and_are_expanded(cluster):
    cluster.apply(secret("words", key="hidden"))
    env = [
        {"name": "A", "valueFrom": {"secretKeyRef": {"name": "words", "key": "key"}}},
        {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['app']"}}},
        {"name": "C", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}}},
        {"name": "D", "value": "$(A)-$(B)"},
    ]
    manifest = pod("env", "echo '$(D) $(C) $$(A) $(NONE)'", env=env, resources={"limits": {"cpu": "0.5"}})
    assert printed_by(cluster, manifest) == "hidden-env 500 $(A) $(NONE)"


def test_a_claim_is_bound_and_found_from_the_folder_that_holds_its_mount(cluster):
    (cluster.claim("files") / "note").write_text("kept")
    spec = {"volumes": [{"name": "files", "persistentVolumeClaim": {"claimName": "files"}}]}
    mounts = [{"name": "files", "mountPath": "/mnt/claims/files"}]
    assert (
        printed_by(cluster, pod("claim", "cd /mnt/claims; cat files/note", spec, volumeMounts=mounts))
        == "kept"
    )
    assert cluster.get("pvc", "files")["status"]["phase"] == "Bound"


def test_a_pod_acts_as_its_service_account_or_as_nobody(cluster):
    script = f"{cluster.layout.folder}/bin/kubectl --cache-dir=cache auth whoami"
    assert "system:serviceaccount:default:default" in printed_by(cluster, pod("account", script))
    without = pod("no-account", "echo $KUBECONFIG", {"automountServiceAccountToken": False})
    assert printed_by(cluster, without) == os.devnull


def test_a_killed_container_and_a_hung_one_are_restarted(cluster):
    cluster.apply(
        web_pod(
            "phoenix", {"emptyDir": {}}, startupProbe=PROBE | {"failureThreshold": 60}, livenessProbe=PROBE
        )
    )
    for restarts, by in enumerate((signal.SIGKILL, signal.SIGSTOP), start=1):
        wait_until_ready(cluster, "phoenix")
        cluster.kill_container("phoenix", by=by)
        wait_for(lambda restarts=restarts: status(cluster, "phoenix")["restartCount"] == restarts)
        assert status(cluster, "phoenix")["lastState"]["terminated"]["exitCode"] == 137


def test_a_crash_loop_and_a_missing_image_show_their_cause(cluster):
    crash = pod("crash", "echo no model; exit 3", terminationMessagePolicy="FallbackToLogsOnError")
    cluster.apply(crash, pod("unpulled", "true", image="registry.invalid/server"))
    wait_for(lambda: status(cluster, "crash")["state"]["waiting"]["reason"] == "CrashLoopBackOff")
    last = status(cluster, "crash")["lastState"]["terminated"]
    assert (last["exitCode"], last["message"]) == (3, "no model\n")
    wait_for(lambda: status(cluster, "unpulled")["state"]["waiting"]["reason"] == "ImagePullBackOff")


def test_deletion_runs_the_hook_then_signals_then_kills_every_process(cluster, tmp_path):
    record = tmp_path / "record"
    script = f"trap 'echo term >> {record}' TERM; sleep 600 & echo $! > {record}; while :; do sleep 0.1; done"
    hook = {"preStop": {"exec": {"command": ["sh", "-c", f"echo hook >> {record}"]}}}
    cluster.apply(pod("stubborn", script, {"terminationGracePeriodSeconds": 3}, lifecycle=hook))
    child = wait_for(record.read_text).strip()
    cluster.kubectl("delete", "pod", "stubborn")
    assert record.read_text().split() == [child, "hook", "term"]
    wait_for(lambda: not Path("/proc", child, "cwd").exists())


def test_an_image_can_have_a_stand_in(cluster):
    cluster.stand_in("fake", ["echo", "stood in for"])
    assert (
        printed_by(cluster, pod("fake", "", image="fake", command=["lorakeet", "serve"]))
        == "stood in for serve"
    )


@pytest.mark.cgroup
def test_a_cpu_limit_is_a_cgroup_that_follows_a_resize_and_is_removed(cluster):
    cluster.apply(pod("limited", "exec sleep 600", resources={"limits": {"cpu": "500m"}}))
    wait_until_ready(cluster, "limited")
    if "without its CPU limit" in (cluster.layout.logs / "node.log").read_text():
        pytest.skip("this user may not make a cgroup")
    uid = cluster.get("pod", "limited")["metadata"]["uid"]
    folder = next(Path("/sys/fs/cgroup").rglob(f"lorakeet-{uid[:8]}-main"))
    quota = next(path for path in (folder / "cpu.max", folder / "cpu.cfs_quota_us") if path.exists())
    assert (folder / "cgroup.procs").read_text().split() == [str(cluster.pid("limited"))]
    assert quota.read_text().split()[0] == "50000"

    patch = '{"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "1"}}}]}}'
    cluster.kubectl("patch", "pod", "limited", "--subresource=resize", "--patch", patch)
    wait_for(lambda: quota.read_text().split()[0] == "100000")
    cluster.kubectl("delete", "pod", "limited")
    assert not folder.exists()
