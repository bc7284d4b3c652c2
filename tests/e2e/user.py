"""A release and one namespace on the cluster that KUBECONFIG names, used through kubectl and Helm alone."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from lorakeet_operator import kinds
from tests.operator.tenant import GATEWAY, adapter, deployment, is_whole, keys, manifest
from tests.support import tiny
from tests.support.cluster import condition
from tools.local_cluster.cluster import CHART, RELEASE, RELEASE_NAMESPACE
from tools.programs import ROOT, output, program
from tools.waiting import wait_for

NAMESPACE = "lorakeet-e2e"
REGISTRY = os.environ.get("E2E_REGISTRY", "")
TAG = os.environ.get("E2E_TAG", "")
KEY = "first-key"
PROMPT = [5, 6, 7]
PATIENCE_SECONDS = 900
"""Enough for a server to start under emulation, on a busy machine."""

_CLIENT = (Path(__file__).parent / "client.py").read_text()


def kubectl(*arguments, stdin=""):
    return output([program("kubectl"), f"--namespace={NAMESPACE}", *arguments], stdin)


def helm(*arguments):
    return output([program("helm"), f"--namespace={RELEASE_NAMESPACE}", *arguments, "--timeout=15m"])


def get(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))


def apply(*objects):
    listing = {"apiVersion": "v1", "kind": "List", "items": objects}
    output([program("kubectl"), "apply", f"--namespace={NAMESPACE}", "--filename=-"], json.dumps(listing))


def patch(**spec):
    kubectl("patch", "infd/base", "--type=merge", f"--patch={json.dumps({'spec': spec})}")


def eventually(probe, what):
    return wait_for(probe, what, timeout=PATIENCE_SECONDS, interval=2)


def until(resource, kind, reason):
    """The resource, once a condition about its present spec gives this reason."""

    def probe():
        body = get(resource)
        assert body["status"]["observedGeneration"] == body["metadata"]["generation"], body["status"]
        assert condition(body, kind)["reason"] == reason, body["status"]
        return body

    return eventually(probe, f"{resource} to be {reason}")


def pods(component="server"):
    """Those that have not ended, oldest first."""
    selectors = [
        f"--selector=app.kubernetes.io/component={component}",
        "--field-selector=status.phase!=Failed",
    ]
    return get("pods", *selectors, "--sort-by=.metadata.creationTimestamp")["items"]


def server():
    """The name of the only server pod."""
    (pod,) = eventually(lambda: len(found := pods()) == 1 and found, "one server pod")
    return pod["metadata"]["name"]


def install(chart=CHART, tag=TAG):
    images = f"--set-string=image.registry={REGISTRY},image.tag={tag}"
    helm("upgrade", RELEASE, chart, "--install", "--reset-then-reuse-values", "--wait", images)


@contextmanager
def namespaces():
    """Both enforce the restricted Pod Security level. Afterwards nothing of Lorakeet is left."""
    if kinds.ADAPTER.plural in kubectl("get", "crds", "--output=name"):
        pytest.exit("This cluster has Lorakeet's CRDs, which these tests would delete. Use an empty one.", 1)
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    for name in (RELEASE_NAMESPACE, NAMESPACE):
        body = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        kubectl("create", "--filename=-", stdin=json.dumps(body))
    try:
        yield
    finally:
        helm("uninstall", RELEASE, "--ignore-not-found")
        kubectl("delete", "--ignore-not-found", f"--filename={ROOT / 'crds'}")
        kubectl("delete", "namespace", RELEASE_NAMESPACE, NAMESPACE, f"--timeout={PATIENCE_SECONDS}s")


def start_client(folders):
    """The pod that makes the requests. It also fills the claim `files` with these folders, by name."""
    container = {
        "name": "client",
        "image": f"{REGISTRY}/lorakeet-operator:{TAG}".removeprefix("/"),
        "command": ["sleep", "infinity"],
        "volumeMounts": [{"name": "files", "mountPath": "/files"}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "volumes": [{"name": "files", "persistentVolumeClaim": {"claimName": "files"}}],
        "securityContext": {
            "runAsNonRoot": True,
            # Not the servers' user, as a training job would not be.
            "runAsUser": 1000,
            "fsGroup": 1000,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "terminationGracePeriodSeconds": 1,
    }
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    eventually(lambda: get("serviceaccount/default"), "the namespace's service account")
    apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "files"}, "spec": claim},
        manifest(kinds.POD, "client", spec=pod),
    )
    kubectl("wait", "pod/client", "--for=condition=Ready", f"--timeout={PATIENCE_SECONDS}s")
    for name, folder in folders.items():
        kubectl("cp", "--no-preserve", folder, f"client:/files/{name}")
    kubectl("exec", "client", "--", "chmod", "-R", "a+rX", *(f"/files/{name}" for name in folders))


def serve(source="pvc://files/small"):
    """Applies the deployment `base` and the adapter `small`, and waits until both are served."""
    spec = {"cpu": "1500m", "cpuRequest": "100m", "apiKeysSecretRef": {"name": "keys"}}
    disk = {"name": "server", "resources": {"limits": {"ephemeral-storage": "64Mi"}}}
    spec["podTemplate"] = {"spec": {"containers": [disk]}}
    apply(keys("keys", KEY), deployment(image=None, routing=GATEWAY, **spec), adapter("small", source))
    until("infd/base", "Progressing", "Complete")
    until("lora/small", "Ready", "Served")


def _client(*flags, **order):
    return ["exec", *flags, "client", "--", "python", "-Ic", _CLIENT, json.dumps(order)]


def _completion(model, key, **more):
    body = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0} | more
    return {"url": f"{get('infd/base')['status']['url']}/v1/completions", "key": key, "body": body}


def ask(model, key=KEY):
    return json.loads(kubectl(*_client(**_completion(model, key))))


def assert_answers_as(name, model, folder):
    answer = ask(name)
    assert answer["status"] == 200, answer
    expected = torch.max(tiny.reference_logprobs(model, folder, PROMPT)[-1]).item()
    logprobs = json.loads(answer["text"])["choices"][0]["logprobs"]["token_logprobs"]
    assert logprobs == [pytest.approx(expected, abs=1e-3)]


def metric(pod, name, **labels):
    url = f"http://{get('pod', pod)['status']['podIP']}:8000/metrics"
    text = json.loads(kubectl(*_client(url=url, key=KEY)))["text"]
    samples = (one for family in text_string_to_metric_families(text) for one in family.samples)
    (value,) = (one.value for one in samples if one.name == name and labels.items() <= one.labels.items())
    return value


@contextmanager
def traffic(model, log, pause=1.5, tokens=2):
    """Streams from before the block until after it. Every one must be answered whole."""
    order = _completion(model, KEY, max_tokens=tokens, ignore_eos=True, stream=True) | {"repeat": pause}
    command = [program("kubectl"), f"--namespace={NAMESPACE}", *_client("--stdin", **order)]
    with log.open("w") as lines, subprocess.Popen(command, stdin=subprocess.PIPE, stdout=lines) as client:
        eventually(log.read_text, "the first answer")
        yield
    assert client.returncode == 0
    answers = [json.loads(line) for line in log.read_text().splitlines()]
    assert [one for one in answers if one["status"] != 200 or not is_whole(one["text"])] == []
    print(f"{len(answers)} streams, none failed", file=sys.stderr)
