"""Computes an InferenceDeployment's status."""

from dataclasses import dataclass

from lorakeet.common.catalog import Pin
from lorakeet_operator.plan.conditions import KSTATUS, Cause, build_condition, is_condition_true, kstatus
from lorakeet_operator.plan.pods import Pod, ServerPod
from lorakeet_operator.plan.throttling import throttling_cause
from lorakeet_operator.render import metadata, workload
from lorakeet_operator.render.cpu import Cpu
from lorakeet_operator.resources.deployment import CpuStatus, DeploymentStatus, InferenceDeployment
from lorakeet_operator.resources.fields import Json


@dataclass(frozen=True)
class ObservedState:
    deployment: InferenceDeployment
    replicas: int
    servers: list[ServerPod]
    gateways: list[Pod]
    workloads: list[Json]
    """The Deployments of the servers and of the gateways."""
    routed: bool
    """The Service behind `status.url` exists and is owned by this resource."""
    pin: Pin | None
    blocked: Cause | None
    """Why the spec could not be applied."""
    fault: Cause | None
    """Why some pod is not running."""
    cpu: Cpu | None
    throttled: bool
    tenant_problem: Cause | None = None
    wait: Cause | None = None
    """What a pod that wakes the deployment is waiting for. It would be a fault at another time."""
    held: Cause | None = None
    """Why the servers are kept on the old base model."""

    @property
    def problem(self) -> Cause | None:
        """Why the pods will not come to match the spec until somebody acts."""
        return self.blocked or (self.held if self.held and self.held.fault else None) or self.fault

    @property
    def ready(self) -> int:
        return sum(server.ready for server in self.servers)

    @property
    def idle(self) -> bool:
        """Autoscaling has scaled to zero, and a gateway is ready to hold requests until a pod starts."""
        autoscaling = self.deployment.spec.autoscaling
        may_sleep = autoscaling is not None and autoscaling.min_replicas == 0 and self.pin is not None
        return may_sleep and not self.ready and not self.fault and any(one.ready for one in self.gateways)


def outage(observed: ObservedState) -> Cause | None:
    """The cause that adapters report while the deployment serves nothing. None while it serves."""
    if observed.routed and (observed.ready or observed.idle):
        return None
    name = observed.deployment.metadata.name
    # The message never varies, since each change would cost a status write for every adapter.
    message = f"InferenceDeployment {name} has no ready pod. `kubectl describe infd {name}` says why."
    return Cause("DeploymentNotReady", message, fault=False)


def deployment_status(observed: ObservedState, now: float) -> tuple[DeploymentStatus, dict[str, Cause]]:
    """The status, and the cause that each of its conditions gives."""
    deployment = observed.deployment
    before = deployment.status.conditions
    waiting, problem = observed.held or observed.wait or _progress_cause(observed), observed.problem
    complete = Cause("Complete", "Every pod runs the present spec.", fault=False)
    conditions = {
        "Ready": _ready_condition(observed, problem or waiting, is_condition_true(before, "Ready")),
        "Progressing": (waiting is not None and problem is None, problem or waiting or complete),
        "CPUThrottled": (
            observed.throttled,
            throttling_cause(observed.throttled, observed.cpu, observed.servers),
        ),
    }
    if (tenants := deployment.spec.tenants) is not None:
        accepted = Cause("Accepted", f"The list of tenants is in force. It has {len(tenants)}.", fault=False)
        conditions["TenantsAccepted"] = (not observed.tenant_problem, observed.tenant_problem or accepted)
    conditions |= kstatus(problem or waiting or observed.tenant_problem)
    generation = deployment.metadata.generation
    status = DeploymentStatus(
        observed_generation=generation,
        url=workload.url(deployment) if observed.routed else None,
        desired_replicas=observed.replicas,
        replicas=sum(not server.terminating for server in observed.servers),
        ready_replicas=observed.ready,
        selector=",".join(f"{key}={value}" for key, value in metadata.selector(deployment, "server").items()),
        model_revision=observed.pin.revision if observed.pin else None,
        cpu=CpuStatus(limit=observed.cpu.limit, threads_per_rank=observed.cpu.budget.threads)
        if observed.cpu
        else None,
        conditions=[
            build_condition(name, value, cause, generation, before, now)
            for name, (value, cause) in conditions.items()
        ],
    )
    return status, {name: cause for name, (_, cause) in conditions.items() if name not in KSTATUS}


def _ready_condition(
    observed: ObservedState, unfinished: Cause | None, was_ready: bool
) -> tuple[bool, Cause]:
    """`Ready` becomes true once every pod is ready, then stays true as long as any pod serves."""
    if observed.blocked:
        return False, observed.blocked
    if observed.idle and (was_ready or not observed.replicas):
        return True, Cause("Idle", "No pod is ready. The gateway holds requests while one starts.", False)
    if not observed.replicas and not observed.deployment.spec.autoscaling:
        return False, Cause("ScaledToZero", "spec.replicas is 0. Raise it to serve requests.", fault=False)
    if unfinished and not (was_ready and observed.ready):
        return False, unfinished
    note = f" {observed.problem.message}" if observed.problem else ""
    return True, Cause(
        "Serving", f"{observed.ready} of {observed.replicas} pods take requests.{note}", fault=False
    )


def _progress_cause(observed: ObservedState) -> Cause | None:
    """What the rollout is still waiting for. None once it is complete."""
    if observed.ready < observed.replicas:
        others = "The others are starting, loading the model, or failing their probes."
        return Cause(
            "Starting", f"{observed.ready} of {observed.replicas} pods are ready. {others}", fault=False
        )
    expected = 2 if observed.deployment.spec.routing.mode == "Gateway" else 1
    if len(observed.workloads) < expected or not all(map(_rolled_out, observed.workloads)):
        return Cause("Rolling", "Waiting for server and gateway pods of the present spec.", fault=False)
    if expected == 2 and not any(gateway.ready for gateway in observed.gateways):
        return Cause("Starting", "Waiting for a gateway pod.", fault=False)
    if observed.replicas and observed.pin is None:
        return Cause("Starting", "Waiting for a pod's first report.", fault=False)
    return None


def _rolled_out(workload: Json) -> bool:
    status, wanted = workload.get("status", {}), workload["spec"]["replicas"]
    counts = [status.get(key, 0) for key in ("replicas", "updatedReplicas", "readyReplicas")]
    return bool(
        status.get("observedGeneration") == workload["metadata"]["generation"] and counts == [wanted] * 3
    )
