"""The work queue of one deployment key: it runs reconciles one at a time, with debouncing and backoff.

A worker exists while an InferenceDeployment has that name, or a LoRAAdapter refers to it.
"""

import asyncio
import contextlib
import logging
import math
import time
from http import HTTPStatus

from lorakeet_operator import kinds
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.adapter_status import StatusContext
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.grants import NOT_GRANTED
from lorakeet_operator.plan.revisions import exclude_from_catalog
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.adapter_tracker import AdapterStatusTracker
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.kube import ApiError
from lorakeet_operator.reconcile.reconciler import DeploymentReconciler
from lorakeet_operator.resources.deployment import InferenceDeployment

logger = logging.getLogger(__name__)

_MIN_DEBOUNCE_SECONDS = 0.01
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 5


class Worker:
    def __init__(self, context: Context, key: Key) -> None:
        self._context = context
        self._key = key
        self._dirty = asyncio.Event()
        self._tracker = AdapterStatusTracker(context, key, self.enqueue)
        self._reconciler: DeploymentReconciler | None = None

    def enqueue(self) -> None:
        """Requests a reconcile. Any number of calls before it starts cause just one."""
        self._dirty.set()

    def uses_secrets_of(self, namespace: str) -> bool:
        reconciler = self._reconciler
        return namespace == self._key.namespace or (reconciler is not None and reconciler.grants(namespace))

    async def run(self) -> None:
        cache, backoff = self._context.cache, _INITIAL_BACKOFF_SECONDS
        self.enqueue()
        try:
            while cache.get(kinds.INFERENCE_DEPLOYMENT, self._key) or cache.group(kinds.ADAPTER, self._key):
                changed, started = self._dirty.is_set(), time.process_time()
                self._dirty.clear()
                requeue_at = await self._try_reconcile(changed)
                if requeue_at is None:
                    self.enqueue()
                    await asyncio.sleep(backoff)
                    backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
                    continue
                backoff = _INITIAL_BACKOFF_SECONDS
                # Sleeping for as long as the reconcile computed batches a flood of changes into few
                # reconciles.
                pod_debounce = self._reconciler.debounce_until - time.time() if self._reconciler else 0
                await asyncio.sleep(max(time.process_time() - started, pod_debounce, _MIN_DEBOUNCE_SECONDS))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if requeue_at == math.inf else requeue_at - time.time()):
                        await self._dirty.wait()
        finally:
            self._drop_reconciler()
            metrics.forget(metrics.ADAPTERS, self._key)

    async def _try_reconcile(self, changed: bool) -> float | None:
        """Returns when to reconcile again, or None if this reconcile failed."""
        try:
            with metrics.RECONCILE_SECONDS.time():
                requeue_at = await self._reconcile(changed)
        except Exception as error:
            # A conflict only means that the cache was stale, so it is retried without being counted or
            # logged.
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                metrics.RECONCILES.labels("error").inc()
                metrics.ERRORS.labels("reconcile").inc()
                logger.error(
                    "cannot reconcile %s/%s: %s", *self._key, error, exc_info=not isinstance(error, ApiError)
                )
            return None
        metrics.RECONCILES.labels("ok").inc()
        return requeue_at

    async def _reconcile(self, changed: bool) -> float:
        body = self._context.cache.get(kinds.INFERENCE_DEPLOYMENT, self._key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._drop_reconciler()
            return self._report_deployment_missing()
        deployment = InferenceDeployment.model_validate(body)
        if self._reconciler is None or self._reconciler.uid != deployment.metadata.uid:
            self._drop_reconciler()
            self._reconciler = DeploymentReconciler(
                self._context,
                self._key,
                uid=deployment.metadata.uid,
                tracker=self._tracker,
                enqueue=self.enqueue,
            )
        return await self._reconciler.reconcile(deployment, changed)

    def _report_deployment_missing(self) -> float:
        now, name = time.time(), self._key.name
        message = (
            f"This namespace has no InferenceDeployment {name}. Create it, or correct spec.deploymentRef."
        )
        cause = Cause("DeploymentNotFound", message)
        access = Access(name, (), {})
        adapters = [
            exclude_from_catalog(
                one.adapter,
                access,
                one.stable,
                one.canary,
                cause if one.adapter.metadata.namespace == self._key.namespace else NOT_GRANTED,
            )
            for one in self._tracker.refresh(now)
        ]
        return self._tracker.update_statuses(adapters, StatusContext(cause), now)

    def _drop_reconciler(self) -> None:
        if self._reconciler:
            self._reconciler.close()
            self._reconciler = None
