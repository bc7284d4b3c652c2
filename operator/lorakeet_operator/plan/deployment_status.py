"""What an InferenceDeployment's status should say."""

from dataclasses import dataclass

from lorakeet.common.catalog import Pin
from lorakeet_operator.plan.conditions import Cause, condition, holds
from lorakeet_operator.plan.pods import Pod, Server
from lorakeet_operator.plan.throttling import throttling_cause
from lorakeet_operator.render import metadata, workload
from lorakeet_operator.render.cpu import Cpu
from lorakeet_operator.resources.deployment import CpuStatus, DeploymentStatus, InferenceDeployment
from lorakeet_operator.resources.fields import Json


@dataclass(frozen=True)
class Observed:
    deployment: InferenceDeployment
    replicas: int
    servers: list[Server]
    gateways: list[Pod]
    workloads: list[Json]
    """The Deployments of the servers and of the gateways."""
    routed: bool
    """The Service behind the URL is ours."""
    pin: Pin | None
    blocked: Cause | None
    """Why the spec could not be applied."""
    fault: Cause | None
    """Why some pod is not running."""
    cpu: Cpu | None
    throttled: bool

    @property
    def ready(self) -> int:
        return sum(server.ready for server in self.servers)

    @property
    def sleeping(self) -> bool:
        """No pod is ready, as autoscaling intends, and a gateway holds requests until one is."""
        autoscaling = self.deployment.spec.autoscaling
        may_sleep = autoscaling is not None and autoscaling.min_replicas == 0 and self.pin is not None
        return may_sleep and not self.ready and not self.fault and any(one.ready for one in self.gateways)


def outage(seen: Observed) -> Cause | None:
    """Why no request to the URL is served, as its adapters should say it."""
    if seen.routed and (seen.ready or seen.sleeping):
        return None
    name = seen.deployment.metadata.name
    # The message is the same whatever the cause: each change of it is a write for every adapter.
    message = f"InferenceDeployment {name} has no ready pod. `kubectl describe infd {name}` says why."
    return Cause("DeploymentNotReady", message, fault=False)


def deployment_status(seen: Observed, now: float) -> tuple[DeploymentStatus, dict[str, Cause]]:
    """The status, and the cause that each of its conditions gives."""
    deployment = seen.deployment
    before = deployment.status.conditions
    waiting = _waiting(seen)
    trouble = seen.blocked or seen.fault
    complete = Cause("Complete", "Every pod runs the present spec.", fault=False)
    verdicts = {
        "Ready": _ready(seen, trouble or waiting, holds(before, "Ready")),
        "Progressing": (waiting is not None and trouble is None, trouble or waiting or complete),
        "CPUThrottled": (seen.throttled, throttling_cause(seen.throttled, seen.cpu, seen.servers)),
    }
    generation = deployment.metadata.generation
    status = DeploymentStatus(
        observed_generation=generation,
        url=workload.url(deployment) if seen.routed else None,
        desired_replicas=seen.replicas,
        replicas=sum(not server.terminating for server in seen.servers),
        ready_replicas=seen.ready,
        selector=",".join(f"{key}={value}" for key, value in metadata.selector(deployment, "server").items()),
        model_revision=seen.pin.revision if seen.pin else None,
        cpu=CpuStatus(limit=seen.cpu.limit, threads_per_rank=seen.cpu.budget.threads) if seen.cpu else None,
        conditions=[
            condition(name, *readiness, generation, before, now) for name, readiness in verdicts.items()
        ],
    )
    return status, {name: cause for name, (_, cause) in verdicts.items()}


def _ready(seen: Observed, unfinished: Cause | None, was_ready: bool) -> tuple[bool, Cause]:
    """Turns true once every pod is ready, and then stays true for as long as requests are served."""
    if seen.blocked:
        return False, seen.blocked
    if seen.sleeping and (was_ready or not seen.replicas):
        return True, Cause("Idle", "No pod is ready. The gateway holds requests while one starts.", False)
    if not seen.replicas and not seen.deployment.spec.autoscaling:
        return False, Cause("ScaledToZero", "spec.replicas is 0. Raise it to serve requests.", fault=False)
    if unfinished and not (was_ready and seen.ready):
        return False, unfinished
    note = f" {seen.fault.message}" if seen.fault else ""
    return True, Cause("Serving", f"{seen.ready} of {seen.replicas} pods take requests.{note}", fault=False)


def _waiting(seen: Observed) -> Cause | None:
    if seen.ready < seen.replicas:
        others = "The others are starting, loading the model, or failing their probes."
        return Cause("Starting", f"{seen.ready} of {seen.replicas} pods are ready. {others}", fault=False)
    expected = 2 if seen.deployment.spec.routing.mode == "Gateway" else 1
    if len(seen.workloads) < expected or not all(map(_rolled_out, seen.workloads)):
        return Cause("Rolling", "Waiting for server and gateway pods of the present spec.", fault=False)
    if expected == 2 and not any(gateway.ready for gateway in seen.gateways):
        return Cause("Starting", "Waiting for a gateway pod.", fault=False)
    if seen.replicas and seen.pin is None:
        return Cause("Starting", "Waiting for a pod's first report.", fault=False)
    return None


def _rolled_out(workload: Json) -> bool:
    status, wanted = workload.get("status", {}), workload["spec"]["replicas"]
    counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")]
    return bool(
        status.get("observedGeneration") == workload["metadata"]["generation"] and counts == [wanted] * 3
    )
