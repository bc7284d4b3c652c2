"""One reconcile of an InferenceDeployment and its LoRAAdapters, from top to bottom."""

import secrets
import time
from collections.abc import Callable

from lorakeet_operator import kinds
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.adapter_reconciler import AdapterReconciler
from lorakeet_operator.reconcile.adapter_tracker import AdapterStatusTracker
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.owned import BlockedError, OwnedObjects
from lorakeet_operator.reconcile.pod_client import PodClient
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.reconcile.tenant_reconciler import TenantReconciler
from lorakeet_operator.reconcile.workload_reconciler import WorkloadReconciler
from lorakeet_operator.render.secrets import read_catalog_secret, read_token, token_secret
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment

_POLL_SECONDS = 3
_AUTOSCALING_POLL_SECONDS = 1
_SYNCING_POLL_SECONDS = 0.1


class DeploymentReconciler:
    """Holds the in-memory state of one InferenceDeployment. A restarted operator rebuilds all of it."""

    def __init__(
        self,
        context: Context,
        key: Key,
        *,
        uid: str,
        tracker: AdapterStatusTracker,
        enqueue: Callable[[], None],
    ) -> None:
        self.uid = uid
        self._context = context
        self._key = key
        self._pod_client = PodClient(context.pods, context.kube.leadership)
        self._pod_set = PodSet(self._pod_client, enqueue)
        self._owned = OwnedObjects(context.kube, context.cache, key, uid)
        stored = read_catalog_secret(self._owned.secret(names.catalog_secret(key.name)))
        self._tenants = TenantReconciler(context, key.namespace, stored, enqueue)
        self._adapters = AdapterReconciler(
            context,
            key,
            stored=stored,
            tracker=tracker,
            pod_set=self._pod_set,
            owned=self._owned,
            enqueue=enqueue,
        )
        self._workload = WorkloadReconciler(
            context, key, pod_set=self._pod_set, owned=self._owned, tenants=self._tenants, enqueue=enqueue
        )
        self._outage: Cause | None = None
        self._blocked: Cause | None = None
        self._postponed = False

    @property
    def debounce_until(self) -> float:
        return self._pod_set.debounce_until

    def grants(self, namespace: str) -> bool:
        return namespace in self._tenants.plan.by_namespace

    async def reconcile(self, deployment: InferenceDeployment, changed: bool) -> float:
        """Returns when to reconcile again, if no change comes first.

        `changed` is false when only a timer fired. The adapters, which may number thousands, are then skipped
        unless one of them has something due.
        """
        changed |= await self._tenants.reconcile(deployment) or self._postponed
        now = time.time()
        self._postponed = self._tenants.is_syncing
        if self._postponed:
            return now + _SYNCING_POLL_SECONDS
        poll_seconds = _AUTOSCALING_POLL_SECONDS if deployment.spec.autoscaling else _POLL_SECONDS
        adapters_due = changed or now >= self._adapters.requeue_at or self._blocked is not None

        # 1. Observe the pods, and what they last reported.
        stored_token = read_token(self._owned.secret(names.token_secret(self._key.name)))
        self._pod_client.token = stored_token or self._pod_client.token or secrets.token_urlsafe(32)
        self._pod_set.desired.poll_seconds = poll_seconds
        self._pod_set.sync(self._context.cache.group(kinds.POD, self._key))

        # 2. Write the catalog Secret and the token Secret. Pods mount both, so they come before the pods.
        self._blocked = None
        try:
            if adapters_due:
                await self._adapters.reconcile(deployment, self._tenants.plan, now)
            await self._owned.apply(token_secret(deployment, self._pod_client.token))
        except BlockedError as error:
            self._blocked = error.cause

        # 3. Apply the Deployments and Services, and update the InferenceDeployment's status.
        outage = await self._workload.reconcile(
            deployment,
            base_pin=self._adapters.base_pin(deployment),
            needs_pod=self._adapters.needs_pod,
            hold=self._adapters.hold,
            blocked=self._blocked,
        )

        # 4. Update the LoRAAdapters' statuses, which depend on whether the deployment serves.
        if (adapters_due or outage != self._outage) and self._pod_set.all_polled:
            await self._adapters.update_statuses(deployment, outage=outage, blocked=self._blocked, now=now)
        self._outage = outage
        return min(self._adapters.requeue_at, now + poll_seconds)

    def close(self) -> None:
        self._adapters.close()
        self._tenants.close()
        self._pod_set.sync([])
        metrics.forget(metrics.REPLICAS, self._key)
        metrics.forget(metrics.ROLL_STALLED, self._key)
