"""One pass over one InferenceDeployment and its adapters."""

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
from lorakeet_operator.reconcile.workload_reconciler import WorkloadReconciler
from lorakeet_operator.render.secrets import read_token, token_secret
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment

_POLL_SECONDS = 3
_AUTOSCALING_POLL_SECONDS = 1


class DeploymentReconciler:
    """All that is remembered of one InferenceDeployment. A new operator finds it again in the cluster."""

    def __init__(
        self, context: Context, key: Key, uid: str, tracker: AdapterStatusTracker, wake: Callable[[], None]
    ) -> None:
        self.uid = uid
        self._context = context
        self._key = key
        self._pod_client = PodClient(context.pods, wake, _POLL_SECONDS)
        self._pod_set = PodSet(self._pod_client)
        self._owned = OwnedObjects(context.kube, context.cache, key, uid)
        self._adapter_reconciler = AdapterReconciler(context, key, tracker, self._pod_set, self._owned)
        self._workload_reconciler = WorkloadReconciler(context, key, self._pod_set, self._owned)
        self._outage: Cause | None = None
        self._blocked: Cause | None = None

    @property
    def not_before(self) -> float:
        return self._pod_set.not_before

    async def reconcile(self, deployment: InferenceDeployment, changed: bool) -> float:
        """Returns when the next pass is due. Without a change, the adapters' half is left out."""
        now, adapter_reconciler = time.time(), self._adapter_reconciler
        changed = changed or now >= adapter_reconciler.due or self._blocked is not None
        self._pod_client.poll_seconds = (
            _AUTOSCALING_POLL_SECONDS if deployment.spec.autoscaling else _POLL_SECONDS
        )
        stored = self._owned.secret(names.token_secret(self._key.name))
        self._pod_client.token = read_token(stored) or self._pod_client.token or secrets.token_urlsafe(32)
        self._pod_set.observe(self._context.cache.group(kinds.POD, self._key))
        self._blocked = None
        try:
            if changed:
                await adapter_reconciler.publish(deployment, now)
            await self._owned.apply(token_secret(deployment, self._pod_client.token))
        except BlockedError as error:
            self._blocked = error.cause
        outage = await self._workload_reconciler.reconcile(
            deployment, adapter_reconciler.pin(deployment), adapter_reconciler.needs_pod, self._blocked
        )
        if (changed or outage != self._outage) and self._pod_set.all_polled:
            await adapter_reconciler.report(deployment, outage, self._blocked, now)
        self._outage = outage
        return min(adapter_reconciler.due, now + self._pod_client.poll_seconds)

    def close(self) -> None:
        self._adapter_reconciler.close()
        self._pod_set.observe([])
        metrics.forget(metrics.REPLICAS, self._key)
