"""Reconciles an InferenceDeployment's workload: decides the replica count, applies it, and updates status."""

import time
from collections.abc import Callable
from dataclasses import replace

from lorakeet.common.catalog import Pin
from lorakeet.common.errors import LorakeetError
from lorakeet_operator import kinds
from lorakeet_operator.plan import faults
from lorakeet_operator.plan.conditions import Cause, is_condition_true
from lorakeet_operator.plan.deployment_status import ObservedState, deployment_status, outage
from lorakeet_operator.plan.events import deployment_events
from lorakeet_operator.plan.pods import Pod
from lorakeet_operator.plan.scaling import Autoscaler
from lorakeet_operator.plan.throttling import ThrottlingMonitor
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.base_change_reconciler import Hold
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.owned import BlockedError, OwnedObjects
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.reconcile.status_writer import StatusUpdate
from lorakeet_operator.reconcile.tenant_reconciler import TenantReconciler
from lorakeet_operator.render.cpu import Cpu
from lorakeet_operator.render.workload import WorkloadState, render
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment

_STUCK_SECONDS = 3
"""How long a pod may be starting before its events are read."""


class WorkloadReconciler:
    """Lives as long as one InferenceDeployment does."""

    def __init__(
        self,
        context: Context,
        key: Key,
        *,
        pod_set: PodSet,
        owned: OwnedObjects,
        tenants: TenantReconciler,
        enqueue: Callable[[], None],
    ) -> None:
        self._context = context
        self._key = key
        self._pod_set = pod_set
        self._owned = owned
        self._tenants = tenants
        self._enqueue = enqueue
        self._autoscaler: Autoscaler | None = None
        self._throttling = ThrottlingMonitor()
        self._cpu: Cpu | None = None

    async def reconcile(
        self,
        deployment: InferenceDeployment,
        *,
        base_pin: Pin | None,
        needs_pod: bool,
        hold: Hold | None,
        blocked: Cause | None,
    ) -> Cause | None:
        """Returns why the deployment serves no request, or None if it serves.

        `blocked` says why the Secrets could not be written. If it is set, only the status is updated.
        """
        now, pod_set = time.time(), self._pod_set
        pods: list[Pod] = [*pod_set.servers, *pod_set.gateways]
        fault = faults.first_fault(
            self._owned.live(kinds.DEPLOYMENT), pods, await self._pod_warnings(pods, now)
        )
        wait = None
        if fault and _is_waking(deployment, pod_set, fault, now):
            wait = replace(fault, fault=False)
            fault = None
        loading = not fault and any(not server.ready and not server.terminating for server in pod_set.servers)
        replicas = self._desired_replicas(deployment, needs_pod or base_pin is None or loading, now)
        blocked = blocked or await self._apply(deployment, replicas, hold, now)
        observed = ObservedState(
            deployment=deployment,
            replicas=replicas,
            servers=pod_set.servers,
            gateways=pod_set.gateways,
            workloads=self._owned.live(kinds.DEPLOYMENT),
            routed=self._owned.service(self._key.name) is not None,
            pin=base_pin,
            blocked=blocked,
            fault=fault or faults.unreachable(pod_set.servers, now),
            cpu=self._cpu,
            throttled=self._throttling.is_throttled(
                pod_set.servers, is_condition_true(deployment.status.conditions, "CPUThrottled")
            ),
            wait=wait,
            held=hold.cause if hold else None,
            tenant_problem=self._tenants.problem(pod_set.servers),
        )
        self._update_status(observed, now)
        return outage(observed)

    def _desired_replicas(self, deployment: InferenceDeployment, needs_pod: bool, now: float) -> int:
        spec = deployment.spec
        if spec.autoscaling is None:
            self._autoscaler = None
            return spec.max_replicas
        if self._autoscaler is None:
            last = deployment.status.desired_replicas
            self._autoscaler = Autoscaler(1 if last is None else last, now)
        return self._autoscaler.decide(
            spec.autoscaling, self._pod_set.servers, self._pod_set.demands, needs_pod, now
        )

    async def _apply(
        self, deployment: InferenceDeployment, replicas: int, hold: Hold | None, now: float
    ) -> Cause | None:
        pods_service = self._owned.service(names.pods_service(self._key.name))
        state = WorkloadState(
            replicas=replicas,
            replace=deployment.spec.update_strategy == "Auto"
            and faults.surge_is_blocked(self._pod_set.servers, now),
            gateway_ready=any(gateway.ready for gateway in self._pod_set.gateways),
            pods_ip=pods_service["spec"]["clusterIP"] if pods_service else None,
            held_template=hold.template if hold else None,
            tenant_namespaces=self._tenants.plan.by_namespace,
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
        # Until the pods' Service exists, the gateway cannot be rendered, and must not be pruned as unwanted.
        if pods_service or deployment.spec.routing.mode != "Gateway":
            await self._owned.prune(workload.objects)
        return None

    def _update_status(self, observed: ObservedState, now: float) -> None:
        deployment, statuses = observed.deployment, self._context.statuses
        status, causes = deployment_status(observed, now)
        metrics.REPLICAS.labels(*self._key, "desired").set(observed.replicas)
        metrics.REPLICAS.labels(*self._key, "ready").set(observed.ready)
        metrics.ROLL_STALLED.labels(*self._key).set(observed.problem is not None and observed.problem.fault)
        if status == deployment.status:
            statuses.cancel(kinds.INFERENCE_DEPLOYMENT, deployment.metadata)
            return
        events = deployment_events(deployment, status, causes)
        statuses.submit(
            StatusUpdate(kinds.INFERENCE_DEPLOYMENT, deployment.metadata, status, events, self._enqueue)
        )

    async def _pod_warnings(self, pods: list[Pod], now: float) -> dict[str, str]:
        """The last Warning event of the oldest pod that is stuck Pending on a node, by the pod's name."""
        stuck = [pod for pod in pods if faults.is_starting(pod) and now - pod.created > _STUCK_SECONDS]
        if not stuck:
            return {}
        pod = min(stuck, key=lambda pod: (pod.created, pod.name))
        fields = f"involvedObject.uid={pod.body['metadata']['uid']},type=Warning"
        events, _ = await self._context.kube.list(kinds.EVENT, self._key.namespace, fields)
        warning = faults.last_warning(events)
        return {pod.name: warning} if warning else {}


def _is_waking(deployment: InferenceDeployment, pod_set: PodSet, fault: Cause, now: float) -> bool:
    """A wake from zero may wait for a node or an image for as long as the gateway holds its requests."""
    spec = deployment.spec
    return (
        spec.autoscaling is not None
        and spec.autoscaling.min_replicas == 0
        and is_condition_true(deployment.status.conditions, "Ready")
        and not any(server.ready for server in pod_set.servers)
        and faults.may_pass(fault, pod_set.servers, spec.routing.gateway.hold_seconds, now)
    )
