"""One namespace of the local cluster, as its user works with it. The operator's benchmarks use it too."""

import base64
import json
import ssl
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from lorakeet_operator import kinds
from lorakeet_operator.resources.fields import Json
from tests.operator import stand_in
from tests.support.cluster import LocalCluster, condition, wait_for

STAND_IN = "stand-in"
OPERATOR_NAMESPACE = "lorakeet-system"
OPERATOR_PODS = "app.kubernetes.io/component=operator"
GATEWAY = {"gateway": {"replicas": 1}}


def install(cluster: LocalCluster, values: Json | None = None) -> None:
    cluster.stand_in(STAND_IN, [sys.executable, "-P", stand_in.__file__])
    cluster.install_chart(values)


def manifest(kind: kinds.Kind, name: str, **content: Any) -> Json:
    metadata = {"name": name} | content.pop("metadata", {})
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata} | content


def adapter(name: str, source: str | None = None, on: str = "base", **spec: Any) -> Json:
    spec = {"deploymentRef": {"name": on}, "source": source or f"pvc://files/{name}"} | spec
    return manifest(kinds.ADAPTER, name, spec=spec)


def keys(name: str, *values: str) -> Json:
    """A Secret of API keys."""
    data = {f"key-{index}": base64.b64encode(value.encode()).decode() for index, value in enumerate(values)}
    return manifest(kinds.SECRET, name, data=data)


def deployment(name: str = "base", **spec: Any) -> Json:
    """Stand-ins behind a plain Service, unless `spec` says otherwise. None leaves a field out."""
    usual = {
        "model": {"source": "pvc://files/model"},
        "gpus": 0,
        "drainSeconds": 10,
        "image": STAND_IN,
        "routing": {"mode": "Service"},
    }
    spec = {key: value for key, value in (usual | spec).items() if value is not None}
    return manifest(kinds.INFERENCE_DEPLOYMENT, name, spec=spec)


class Tenant:
    """Its namespace enforces the restricted Pod Security level, and has the claim `files`."""

    def __init__(self, cluster: LocalCluster) -> None:
        self.cluster = cluster
        self.namespace = cluster.new_namespace({"pod-security.kubernetes.io/enforce": "restricted"})
        self.files: Path = cluster.claim("files", self.namespace)
        token = json.loads(cluster.layout.kubeconfig.read_text())["users"][0]["user"]["token"]
        # Polling with kubectl would take a core.
        self.api = httpx.Client(
            base_url=cluster.layout.api_url,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=cluster.layout.certificate),
            trust_env=False,
            timeout=60,
        )
        # Each request on a connection of its own, so that a Service picks a pod for each.
        self.http = httpx.Client(
            trust_env=False, timeout=120, limits=httpx.Limits(max_keepalive_connections=0)
        )
        self._urls: dict[str, str] = {}

    def close(self) -> None:
        self.api.delete(f"/api/v1/namespaces/{self.namespace}")
        self.api.close()
        self.http.close()

    def reference(self, name: str = "base") -> Json:
        """The `deploymentRef` by which another namespace names a deployment of this one."""
        return {"name": name, "namespace": self.namespace}

    def save(self, folder: str, **weights: Any) -> str:
        """Writes a stand-in's model or adapter, and returns its revision."""
        text = json.dumps({"name": folder} | weights)
        (self.files / folder).mkdir(parents=True, exist_ok=True)
        (self.files / folder / "weights.json").write_text(text)
        return stand_in.revision_of(text)

    def apply(self, *objects: Json) -> None:
        self.cluster.apply(*objects, namespace=self.namespace)

    def kubectl(self, *arguments: str) -> str:
        return self.cluster.kubectl("--namespace", self.namespace, *arguments)

    def get(self, kind: kinds.Kind, name: str = "base") -> Any:
        answer = self.api.get(kind.path(self.namespace, name))
        return None if answer.status_code == 404 else answer.raise_for_status().json()

    def every(self, kind: kinds.Kind, **query: str) -> list[Json]:
        return list(self.api.get(kind.path(self.namespace), params=query).raise_for_status().json()["items"])

    def patch(self, kind: kinds.Kind, name: str, **content: Any) -> None:
        headers = {"Content-Type": "application/merge-patch+json"}
        self.api.patch(kind.path(self.namespace, name), json=content, headers=headers).raise_for_status()

    def delete(self, kind: kinds.Kind, name: str) -> None:
        self.api.delete(kind.path(self.namespace, name)).raise_for_status()

    def until(self, kind: kinds.Kind, name: str, test: Callable[[Json], object]) -> Json:
        """The resource, once its status is of its present spec and passes the test."""

        def probe() -> Json:
            body: Json = self.get(kind, name)
            assert body["status"]["observedGeneration"] == body["metadata"]["generation"], body["status"]
            assert test(body), body["status"]
            return body

        return wait_for(probe, f"{kind.name} {name}", interval=0.05)

    def adapter(self, name: str, reason: str = "Served", **status: Any) -> Json:
        return self.until(kinds.ADAPTER, name, _says("Ready", reason, status))

    def deployment(
        self, reason: str = "Complete", name: str = "base", of: str = "Progressing", **status: Any
    ) -> Json:
        return self.until(kinds.INFERENCE_DEPLOYMENT, name, _says(of, reason, status))

    def pods(self, component: str = "server", name: str = "base") -> list[str]:
        """The pods that are not terminating."""
        selector = f"lorakeet.dev/deployment={name},app.kubernetes.io/component={component}"
        found = [pod["metadata"] for pod in self.every(kinds.POD, labelSelector=selector)]
        return [pod["name"] for pod in found if "deletionTimestamp" not in pod]

    def address(self, pod: str) -> str:
        return f"http://{self.get(kinds.POD, pod)['status']['podIP']}:8000"

    def url(self, name: str = "base") -> str:
        """Remembered, so that requests go on while the API server is down."""
        if name not in self._urls:
            self._urls[name] = f"http://{self.get(kinds.SERVICE, name)['spec']['clusterIP']}:8000"
        return self._urls[name]

    def ask(
        self, model: str, url: str | None = None, tokens: int = 1, key: str = "", **more: Any
    ) -> httpx.Response:
        body = {"model": model, "prompt": [5, 6, 7], "max_tokens": tokens, "temperature": 0} | more
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return self.http.post(f"{url or self.url()}/v1/completions", json=body, headers=headers)

    def revision(self, model: str, url: str | None = None) -> str:
        """The revision that answers a request for the name."""
        return self.ask(model, url).raise_for_status().headers["x-lorakeet-revision"]

    def event(self, name: str, reason: str) -> Json:
        fields = f"involvedObject.name={name},reason={reason},source=lorakeet-operator"
        return wait_for(lambda: self.every(kinds.EVENT, fieldSelector=fields), f"the event {reason}")[0]

    @contextmanager
    def traffic(self, model: str, clients: int = 2, **request: Any) -> Iterator[Counter[object]]:
        """Steady requests. Once they have ended, the counter has each status code and each kind of error."""
        url, stop, outcomes = self.url(), Event(), Counter[object]()

        def client() -> Counter[object]:
            own = Counter[object]()
            while not own or not stop.is_set():
                try:
                    answer = self.ask(model, url, **request)
                    # A stream that fails has begun with a 200 all the same.
                    cut = request.get("stream") and answer.is_success and not is_whole(answer.text)
                    own["cut short" if cut else answer.status_code] += 1
                except httpx.TransportError as error:
                    own[type(error).__name__] += 1
                time.sleep(0.05)
            return own

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client) for _ in range(clients)]
            try:
                yield outcomes
            finally:
                stop.set()
        for one in running:
            outcomes.update(one.result())

    def operator(self) -> Json:
        path = kinds.POD.path(OPERATOR_NAMESPACE)
        (pod,) = self.api.get(path, params={"labelSelector": OPERATOR_PODS}).json()["items"]
        return dict(pod)

    def operator_log(self) -> str:
        return self.cluster.kubectl("logs", self.operator()["metadata"]["name"], "-n", OPERATOR_NAMESPACE)

    def operator_metric(self, name: str, **labels: str) -> float:
        text = self.http.get(f"http://{self.operator()['status']['podIP']}:8080/metrics").text
        return total(text, name, **labels)

    def writes(self) -> float:
        """How many writes the API server has taken, to any kind that the operator may write."""
        plurals = {kind.plural for kind in (*kinds.LISTED, kinds.EVENT)}
        return sum(
            one.value
            for one in _samples(self.api.get("/metrics").text, "apiserver_request_total")
            if one.labels["verb"] not in ("GET", "LIST", "WATCH") and one.labels["resource"] in plurals
        )

    @contextmanager
    def operator_down(self) -> Iterator[None]:
        scale = ["--namespace", OPERATOR_NAMESPACE, "scale", "deployment", "--selector", OPERATOR_PODS]
        self.cluster.kubectl(*scale, "--replicas=0")
        try:
            wait_for(lambda: not self.cluster.pods(OPERATOR_PODS, OPERATOR_NAMESPACE), "the operator to end")
            yield
        finally:
            self.cluster.kubectl(*scale, "--replicas=1")
            wait_for(lambda: condition(self.operator())["status"] == "True", "the operator to start")


def is_whole(stream: str) -> bool:
    return stream.endswith("data: [DONE]\n\n") and 'data: {"error"' not in stream


def _says(name: str, reason: str, status: Json) -> Callable[[Json], bool]:
    return lambda body: condition(body, name)["reason"] == reason and status.items() <= body["status"].items()


def total(metrics: str, name: str, **labels: str) -> float:
    return sum(one.value for one in _samples(metrics, name) if labels.items() <= one.labels.items())


def _samples(metrics: str, name: str) -> list[Sample]:
    lines = "\n".join(line for line in metrics.splitlines() if line.startswith(name))
    families = text_string_to_metric_families(lines)
    return [sample for family in families for sample in family.samples if sample.name == name]
