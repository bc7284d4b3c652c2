"""Resources and pods for the tests that need no cluster."""

from lorakeet.common.catalog import CpuReport, Pin, Report
from lorakeet_operator.plan.checks import Base
from lorakeet_operator.plan.conditions import timestamp
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.resources.adapter import CheckedRevision, LoRAAdapter
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.settings import Settings

SETTINGS = Settings(
    server_image_cuda="cuda", server_image_cpu="cpu", operator_image="operator", operator_namespace="system"
)
BASE = Base("base", "model")


def deployment(name="base", **spec):
    metadata = {"name": name, "namespace": "team", "uid": "uid"}
    return InferenceDeployment.model_validate(
        {"metadata": metadata, "spec": {"model": {"source": "hf://acme/base"}} | spec}
    )


def adapter(name, namespace="team", **spec):
    spec = {"deploymentRef": {"name": "base"}, "source": f"s3://bucket/{name}"} | spec
    return LoRAAdapter.model_validate(
        {"metadata": {"name": name, "namespace": namespace, "uid": f"{namespace}/{name}"}, "spec": spec}
    )


def checked(source, revision, **more):
    usual = {"rank": 8, "size_bytes": 100, "load_seconds": 0.1, "checked_on": "base"}
    return CheckedRevision(source=source, revision=revision, **usual | more)


def server(name, ready=True, created=0, error=None, at=0, periods=0, throttled=0, **report):
    body = {
        "metadata": {"name": name, "uid": name, "creationTimestamp": timestamp(created), "labels": {}},
        "spec": {"containers": []},
        "status": {"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": str(ready)}]},
    }
    cpu = CpuReport(limit_cores=1, threads_per_rank=1, periods=periods, throttled_periods=throttled)
    usual = {"catalog_number": 1, "host_budget_bytes": 1 << 30, "running": 0, "waiting": 0}
    return ServerPod(body, Report(model=Pin(revision="model"), cpu=cpu, **usual | report), at, error)
