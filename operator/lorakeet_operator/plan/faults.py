"""Diagnoses why pods are not running, with messages that say what to change."""

import re
from collections.abc import Iterator, Mapping, Sequence

from kubernetes.utils import parse_quantity

from lorakeet_operator.plan.conditions import Cause, parse_timestamp
from lorakeet_operator.plan.pods import Pod, ServerPod
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json

UNSCHEDULABLE_GRACE_SECONDS = 10
"""How long a new pod stays unschedulable before `updateStrategy: Auto` ends an old one for it."""
UNREACHABLE_SECONDS = 15
"""Longer than the readiness probe takes to notice a pod that hangs."""

_REPLACED_SECONDS = 120
"""How near in time to an eviction the pod that replaces it is created."""
_PASSING = ("Unschedulable", "PodCannotStart")
_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")


def first_fault(workloads: list[Json], pods: list[Pod], warnings: Mapping[str, str]) -> Cause | None:
    """The first reason found for which a pod is not running, looking at the newest pods first.

    `workloads` are the owned Deployments. `warnings` maps a Pending pod's name to its last Warning event.
    """
    for workload in workloads:
        for condition in workload.get("status", {}).get("conditions", []):
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
                return Cause("PodRefused", f"Kubernetes refuses to create a pod: {condition.get('message')}")
    newest_first = sorted(pods, key=lambda pod: (pod.created, pod.name), reverse=True)
    for pod in newest_first:
        if not pod.ready and not pod.terminating:
            fault, eviction = next(_faults(pod, warnings.get(pod.name)), None), _eviction(pod, newest_first)
            # A node that has evicted is tainted for a while, which hides the cause behind `Unschedulable`.
            if fault := (eviction or fault) if fault is None or fault.reason in _PASSING else fault:
                return fault
    return None


def unreachable(servers: list[ServerPod], now: float) -> Cause | None:
    """Reports a ready pod that does not answer the operator, so that catalog changes cannot be confirmed."""
    for server in servers:
        silent = now - max(server.reported_at, server.readiness_changed)
        if server.ready and server.error and silent > UNREACHABLE_SECONDS:
            remedy = (
                f"Check that no NetworkPolicy keeps the operator from port {names.PORT}, or delete the pod."
            )
            if "HTTP 401" in server.error:
                remedy = "It has another admin token. Wait for its Secret mount to update, or delete it."
            return Cause(
                "PodUnreachable",
                f"Pod {server.name} is ready, but {server.error}. Adapters' changes wait for it. {remedy}",
            )
    return None


def is_starting(pod: Pod) -> bool:
    """Scheduled but still Pending. Only the pod's events say what it is waiting for."""
    return (
        not pod.terminating
        and pod.status.get("phase") == "Pending"
        and bool(pod.body["spec"].get("nodeName"))
    )


def last_warning(events: Sequence[Json]) -> str | None:
    """What a starting pod waits for, from its Warning events."""
    # FailedScheduling is out of date once the pod has a node.
    current = [event for event in events if event.get("reason") != "FailedScheduling"]
    current.sort(key=lambda event: event.get("lastTimestamp") or "")
    # The startup probe fails until a server listens, and a busy kubelet says so before the pod is Running.
    return current[-1]["message"] if current and current[-1].get("reason") != "Unhealthy" else None


def may_pass(fault: Cause, pods: Sequence[Pod], seconds: float, now: float) -> bool:
    """Whether the fault may be only a node that is being added or an image that is being pulled."""
    starting = [pod for pod in pods if not pod.ready and not pod.terminating]
    return fault.reason in _PASSING and all(now - pod.created < seconds for pod in starting)


def surge_is_blocked(pods: Sequence[Pod], now: float) -> bool:
    """Whether a new pod is unschedulable for lack of resources that deleting an old pod would free."""
    return any(
        _template_hash(old) != _template_hash(new)
        and old.created <= new.created
        and old.body["spec"].get("nodeName")
        and _makes_room(old, new, lacking)
        for new in pods
        if (lacking := re.findall(r"(\d+) Insufficient ([\w./-]*\w)", _unschedulable(new)))
        and now - new.created >= UNSCHEDULABLE_GRACE_SECONDS
        for old in pods
        if not old.finished
    )


def _makes_room(old: Pod, new: Pod, lacking: list[tuple[str, str]]) -> bool:
    """The scheduler counts the nodes that lack each resource, and does not say which they are.

    If more nodes lack something that the old pod would free than anything else, some lack only that.
    """
    nodes = {True: 0, False: 0}
    for count, resource in lacking:
        freed = _request(old, resource) >= _request(new, resource)
        nodes[freed] = max(nodes[freed], int(count))
    return nodes[True] > nodes[False]


def _eviction(pod: Pod, pods: Sequence[Pod]) -> Cause | None:
    """Reports the eviction that this pod is starting in the wake of. Evicted pods remain for a long time."""
    for evicted in pods:
        if evicted.status.get("reason") != "Evicted" or _template_hash(evicted) != _template_hash(pod):
            continue
        times = (one.get("lastTransitionTime") for one in evicted.status.get("conditions", []))
        ended = max(map(parse_timestamp, filter(None, times)), default=evicted.created)
        if abs(pod.created - ended) < _REPLACED_SECONDS and not pod.has_started:
            return Cause(
                "Evicted",
                f"Pod {evicted.name} was evicted: {evicted.status.get('message', '').strip()[:600]} "
                "For disk, set spec.ephemeralStorage to more than the model's size, or use "
                "spec.model.cacheClaim. For memory, set spec.memory.",
            )
    return None


def _faults(pod: Pod, warning: str | None) -> Iterator[Cause]:
    if why := _unschedulable(pod):
        yield Cause(
            "Unschedulable",
            f"Pod {pod.name} cannot be scheduled: {why} Add a node, or change gpus, cpu, memory, the claims "
            "or podTemplate. If it needs an old pod's room, set updateStrategy to Replace.",
        )
    for container in pod.containers:
        state = container.get("state", {})
        waiting = state.get("waiting", {})
        terminated = state.get("terminated") or container.get("lastState", {}).get("terminated")
        which = f"Container {container['name']} of pod {pod.name}"
        if waiting.get("reason") in _IMAGE_FAULTS:
            yield Cause(
                "ImagePullFailed",
                f"{which} cannot pull the image {container.get('image')}: {waiting.get('message')}. "
                "Check the image's name and the pull secrets.",
            )
        elif terminated and terminated["exitCode"] and not container.get("started"):
            yield _exit_cause(which, pod, terminated)
        else:
            warning = warning or waiting.get("message")
    if warning:
        yield Cause("PodCannotStart", f"Pod {pod.name} cannot start: {warning}")


def _exit_cause(which: str, pod: Pod, terminated: Json) -> Cause:
    if terminated.get("reason") == "OOMKilled":
        return Cause("OutOfMemory", f"{which} ran out of memory. Raise spec.memory.")
    last_line = terminated.get("message", "").strip().rpartition("\n")[2][-700:]
    return Cause(
        "ContainerFailed",
        f"{which} exited with code {terminated['exitCode']}: {last_line or 'it left no message'} "
        f"(`kubectl logs --previous {pod.name}` has its log)",
    )


def _unschedulable(pod: Pod) -> str:
    scheduled = pod.condition("PodScheduled")
    stuck = not pod.terminating and scheduled.get("reason") == "Unschedulable"
    return str(scheduled.get("message", "")).partition(" preemption:")[0] if stuck else ""


def _template_hash(pod: Pod) -> object:
    return pod.body["metadata"]["labels"].get("pod-template-hash")


def _request(pod: Pod, resource: str) -> float:
    requests = (one.get("resources", {}).get("requests", {}) for one in pod.body["spec"]["containers"])
    return float(sum(parse_quantity(one.get(resource, 0)) for one in requests))
