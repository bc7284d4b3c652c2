"""The task that looks after one deployment's name, for as long as a resource has it or refers to it."""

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
from lorakeet_operator.plan.revisions import withheld
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.adapter_tracker import AdapterStatusTracker
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.kube import ApiError
from lorakeet_operator.reconcile.reconciler import DeploymentReconciler
from lorakeet_operator.resources.deployment import InferenceDeployment

logger = logging.getLogger(__name__)

_LEAST_PAUSE_SECONDS = 0.01
_INITIAL_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 5


class Worker:
    def __init__(self, context: Context, key: Key) -> None:
        self._context = context
        self._key = key
        self._changed = asyncio.Event()
        self._tracker = AdapterStatusTracker(context, key, self.wake)
        self._reconciler: DeploymentReconciler | None = None

    def wake(self) -> None:
        self._changed.set()

    async def run(self) -> None:
        cache, retry = self._context.cache, _INITIAL_BACKOFF_SECONDS
        self.wake()
        try:
            while cache.get(kinds.INFERENCE_DEPLOYMENT, self._key) or cache.group(kinds.ADAPTER, self._key):
                changed, started = self._changed.is_set(), time.process_time()
                self._changed.clear()
                due = await self._attempt(changed)
                if due is None:
                    self.wake()
                    await asyncio.sleep(retry)
                    retry = min(2 * retry, _MAX_BACKOFF_SECONDS)
                    continue
                retry = _INITIAL_BACKOFF_SECONDS
                # Resting as long as the pass computed lets a flood of changes gather into few passes.
                for_pods = self._reconciler.not_before - time.time() if self._reconciler else 0
                await asyncio.sleep(max(time.process_time() - started, for_pods, _LEAST_PAUSE_SECONDS))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if due == math.inf else due - time.time()):
                        await self._changed.wait()
        finally:
            self._drop_reconciler()
            metrics.forget(metrics.ADAPTERS, self._key)

    async def _attempt(self, changed: bool) -> float | None:
        """When the next pass is due, or None if this one failed."""
        try:
            with metrics.RECONCILE_SECONDS.time():
                due = await self._reconcile(changed)
        except Exception as error:
            # Losing a race with another writer is routine.
            if not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                metrics.RECONCILES.labels("error").inc()
                metrics.ERRORS.labels("reconcile").inc()
                logger.error(
                    "cannot reconcile %s/%s: %s", *self._key, error, exc_info=not isinstance(error, ApiError)
                )
            return None
        metrics.RECONCILES.labels("ok").inc()
        return due

    async def _reconcile(self, changed: bool) -> float:
        body = self._context.cache.get(kinds.INFERENCE_DEPLOYMENT, self._key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._drop_reconciler()
            return self._report_missing()
        deployment = InferenceDeployment.model_validate(body)
        if self._reconciler is None or self._reconciler.uid != deployment.metadata.uid:
            self._drop_reconciler()
            self._reconciler = DeploymentReconciler(
                self._context, self._key, deployment.metadata.uid, self._tracker, self.wake
            )
        return await self._reconciler.reconcile(deployment, changed)

    def _report_missing(self) -> float:
        now, name = time.time(), self._key.name
        message = (
            f"This namespace has no InferenceDeployment {name}. Create it, or correct spec.deploymentRef."
        )
        cause = Cause("DeploymentNotFound", message)
        adapters = [withheld(one.adapter, one.stable, one.canary, cause) for one in self._tracker.read(now)]
        return self._tracker.report(adapters, StatusContext(Access(name, (), {}), cause), now)

    def _drop_reconciler(self) -> None:
        if self._reconciler:
            self._reconciler.close()
            self._reconciler = None
