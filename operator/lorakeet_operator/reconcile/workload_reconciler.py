"""The deployment's half of a pass: settle the number of pods, apply the workload, and report."""

import time

from lorakeet.common.catalog import Pin
from lorakeet.common.errors import LorakeetError
from lorakeet_operator import kinds
from lorakeet_operator.plan import faults
from lorakeet_operator.plan.conditions import Cause, find, holds
from lorakeet_operator.plan.deployment_status import Observed, deployment_status, outage
from lorakeet_operator.plan.pods import Pod
from lorakeet_operator.plan.scaling import Autoscaler
from lorakeet_operator.plan.throttling import Throttling
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.owned import BlockedError, OwnedObjects
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.reconcile.status_writer import Update
from lorakeet_operator.render.cpu import Cpu
from lorakeet_operator.render.workload import WorkloadState, render
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import DeploymentStatus, InferenceDeployment
from lorakeet_operator.resources.fields import Json

_STUCK_SECONDS = 3
"""How long a pod may be starting before its events are read."""


class WorkloadReconciler:
    """Lives as long as one InferenceDeployment does."""

    def __init__(self, context: Context, key: Key, pod_set: PodSet, owned: OwnedObjects) -> None:
        self._context = context
        self._key = key
        self._pod_set = pod_set
        self._owned = owned
        self._autoscaler: Autoscaler | None = None
        self._throttling = Throttling()
        self._cpu: Cpu | None = None

    async def reconcile(
        self, deployment: InferenceDeployment, pin: Pin | None, needs_pod: bool, blocked: Cause | None
    ) -> Cause | None:
        """Returns why requests are not served, if they are not. Applies nothing if `blocked` already."""
        now, pod_set = time.time(), self._pod_set
        pods: list[Pod] = [*pod_set.servers, *pod_set.gateways]
        fault = faults.first_fault(self._owned.live(kinds.DEPLOYMENT), pods, await self._warnings(pods, now))
        loading = not fault and any(not server.ready and not server.terminating for server in pod_set.servers)
        replicas = self._replicas(deployment, needs_pod or pin is None or loading, now)
        blocked = blocked or await self._apply(deployment, replicas, now)
        seen = Observed(
            deployment=deployment,
            replicas=replicas,
            servers=pod_set.servers,
            gateways=pod_set.gateways,
            workloads=self._owned.live(kinds.DEPLOYMENT),
            routed=self._service(self._key.name) is not None,
            pin=pin,
            blocked=blocked,
            fault=fault or faults.unreachable(pod_set.servers, now),
            cpu=self._cpu,
            throttled=self._throttling.sustained(
                pod_set.servers, holds(deployment.status.conditions, "CPUThrottled")
            ),
        )
        self._report(seen, now)
        return outage(seen)

    def _replicas(self, deployment: InferenceDeployment, needed: bool, now: float) -> int:
        spec = deployment.spec
        if spec.autoscaling is None:
            self._autoscaler = None
            return spec.most_replicas
        if self._autoscaler is None:
            last = deployment.status.desired_replicas
            self._autoscaler = Autoscaler(1 if last is None else last, now)
        return self._autoscaler.decide(
            spec.autoscaling, self._pod_set.servers, self._pod_set.demands, needed, now
        )

    async def _apply(self, deployment: InferenceDeployment, replicas: int, now: float) -> Cause | None:
        pods_service = self._service(names.pods_service(self._key.name))
        state = WorkloadState(
            replicas=replicas,
            replace=deployment.spec.update_strategy == "Auto"
            and faults.needs_room(self._pod_set.servers, now),
            gateway_ready=any(gateway.ready for gateway in self._pod_set.gateways),
            pods_ip=pods_service["spec"]["clusterIP"] if pods_service else None,
        )
        try:
            workload = render(deployment, self._context.settings, state)
            self._cpu = workload.cpu
            for body in workload.objects:
                await self._owned.apply(body)
        except LorakeetError as error:
            return Cause("InvalidSpec", str(error))
        except BlockedError as error:
            return error.cause
        # While its Service is being made anew, the gateway is missing from the objects but still wanted.
        if pods_service or deployment.spec.routing.mode != "Gateway":
            await self._owned.prune(workload.objects)
        return None

    def _report(self, seen: Observed, now: float) -> None:
        deployment, statuses = seen.deployment, self._context.statuses
        status, causes = deployment_status(seen, now)
        metrics.REPLICAS.labels(*self._key, "desired").set(seen.replicas)
        metrics.REPLICAS.labels(*self._key, "ready").set(seen.ready)
        if status == deployment.status:
            statuses.withdraw(kinds.INFERENCE_DEPLOYMENT, deployment.metadata)
            return
        events = _events(deployment, status, causes)
        wake = self._pod_set.client.changed
        statuses.offer(Update(kinds.INFERENCE_DEPLOYMENT, deployment.metadata, status, events, wake))

    def _service(self, name: str) -> Json | None:
        return next(
            (body for body in self._owned.live(kinds.SERVICE) if body["metadata"]["name"] == name), None
        )

    async def _warnings(self, pods: list[Pod], now: float) -> dict[str, str]:
        stuck = [pod for pod in pods if faults.is_starting(pod) and now - pod.created > _STUCK_SECONDS]
        if not stuck:
            return {}
        pod = min(stuck, key=lambda pod: (pod.created, pod.name))
        fields = f"involvedObject.uid={pod.body['metadata']['uid']},type=Warning"
        events, _ = await self._context.kube.list(kinds.EVENT, self._key.namespace, fields)
        # The scheduler's complaints are over once the pod has a node.
        events = [event for event in events if event.get("reason") != "FailedScheduling"]
        events.sort(key=lambda event: event.get("lastTimestamp") or "")
        return {pod.name: events[-1]["message"]} if events else {}


def _events(
    deployment: InferenceDeployment, status: DeploymentStatus, causes: dict[str, Cause]
) -> list[Cause]:
    before = deployment.status
    events = {}
    for name, cause in causes.items():
        was = find(before.conditions, name)
        if was.reason != cause.reason if was else cause.fault or name == "Ready":
            events[cause.reason] = cause
    if deployment.spec.autoscaling and before.desired_replicas not in (None, status.desired_replicas):
        message = f"From {before.desired_replicas} to {status.desired_replicas} pods, to follow the load."
        events["Scaled"] = Cause("Scaled", message, fault=False)
    return list(events.values())
