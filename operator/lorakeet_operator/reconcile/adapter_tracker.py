"""Keeps the parsed LoRAAdapters of one deployment between reconciles, and decides when to write a status."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lorakeet.common.tenants import Confinement
from lorakeet_operator import kinds
from lorakeet_operator.plan.adapter_status import (
    TRANSIENT_REASONS,
    Readiness,
    StatusContext,
    adapter_status,
    assess_readiness,
)
from lorakeet_operator.plan.conditions import is_condition_true
from lorakeet_operator.plan.events import adapter_events
from lorakeet_operator.plan.grants import NOT_GRANTED
from lorakeet_operator.plan.revisions import Revisions, creation_order
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key, version_of
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.status_writer import StatusUpdate
from lorakeet_operator.resources.adapter import AdapterStatus, CheckedRevision, LoRAAdapter

_TRANSIENT_SECONDS = 2
"""A transient state is written only after this long, so that most adapters need a single status write."""
_POD_LIST_SECONDS = 30
"""The minimum interval between writes that change only `status.pods`."""


@dataclass
class TrackedAdapter:
    adapter: LoRAAdapter
    stable: CheckedRevision | None
    """The last good revision. It starts as `status.stable`, and may be newer while a write is pending."""
    canary: CheckedRevision | None
    vouched_under: Confinement | None = None
    """The tenant and sources for which those two have passed `grants.vouched`."""
    spec_changed_at: float | None = None
    """When the current generation was first seen. Cleared once it is Ready."""
    transient_since: float | None = None
    updated_at: float = 0
    """When the object's resourceVersion last changed."""
    creation_order: tuple[str, int] = ("", 0)
    cached_revisions: Revisions | None = None
    """The result of `select_revisions` for this resourceVersion, kept if it has no pending check or fault."""
    cached_readiness: Readiness | None = None
    """The readiness that the stored status is known to match. Valid only with `cached_revisions`."""

    def set_revisions(self, revisions: Revisions) -> None:
        self.stable, self.canary = revisions.stable.checked, revisions.canary.checked
        self.cached_revisions = None if revisions.problem else revisions
        self.cached_readiness = None


class AdapterStatusTracker:
    def __init__(self, context: Context, deployment: Key, enqueue: Callable[[], None]) -> None:
        self._context = context
        self._deployment = deployment
        self._enqueue = enqueue
        self._tracked: dict[str, TrackedAdapter] = {}

    def refresh(self, now: float) -> list[TrackedAdapter]:
        """Reads the adapters from the cache, parsing only those that changed. Returns them oldest first."""
        all_tracked = {}
        for body in self._context.cache.group(kinds.ADAPTER, self._deployment):
            if "deletionTimestamp" in body["metadata"]:
                continue
            tracked = self._tracked.get(body["metadata"]["uid"])
            if tracked is None or tracked.adapter.metadata.resource_version != version_of(body):
                adapter = LoRAAdapter.model_validate(body)
                tracked = tracked or TrackedAdapter(adapter, adapter.status.stable, adapter.status.canary)
                tracked.adapter = adapter
                tracked.updated_at = now
                tracked.creation_order = creation_order(adapter)
                tracked.cached_revisions = None
                if adapter.status.observed_generation != adapter.metadata.generation:
                    tracked.spec_changed_at = tracked.spec_changed_at or now
            all_tracked[tracked.adapter.metadata.uid] = tracked
        for deleted in self._tracked.keys() - all_tracked.keys():
            self._context.statuses.cancel(kinds.ADAPTER, self._tracked[deleted].adapter.metadata)
        self._tracked = all_tracked
        return sorted(all_tracked.values(), key=lambda tracked: tracked.creation_order)

    def update_statuses(
        self, adapters: Iterable[Revisions], status_context: StatusContext, now: float
    ) -> float:
        """Submits each status that has changed. Returns when the earliest deferred write is due."""
        states = Counter(ready=0, pending=0, failed=0)
        requeue_at = math.inf
        for revisions in adapters:
            tracked = self._tracked[revisions.adapter.metadata.uid]
            readiness = assess_readiness(revisions, status_context)
            # Anybody may name a deployment. That must not show among the deployment's own failures.
            if readiness.cause is not NOT_GRANTED:
                states["ready" if readiness.ready else "failed" if readiness.cause.fault else "pending"] += 1
            if revisions is not tracked.cached_revisions or readiness != tracked.cached_readiness:
                requeue_at = min(requeue_at, self._update_status(tracked, revisions, readiness, now))
        if states.total() or self._context.cache.get(kinds.INFERENCE_DEPLOYMENT, self._deployment):
            for state, count in states.items():
                metrics.ADAPTERS.labels(*self._deployment, state).set(count)
        else:
            metrics.forget(metrics.ADAPTERS, self._deployment)
        return requeue_at

    def _update_status(
        self, tracked: TrackedAdapter, revisions: Revisions, readiness: Readiness, now: float
    ) -> float:
        status, metadata = adapter_status(revisions, readiness, now), tracked.adapter.metadata
        if readiness.ready and tracked.spec_changed_at is not None:
            metrics.ADAPTER_READY_SECONDS.observe(now - tracked.spec_changed_at)
            tracked.spec_changed_at = None
        transient = readiness.cause.reason in TRANSIENT_REASONS
        tracked.transient_since = (tracked.transient_since or now) if transient else None
        write_at = _write_at(tracked, status)
        tracked.cached_readiness = readiness if write_at == math.inf else None
        if now < write_at:
            self._context.statuses.cancel(kinds.ADAPTER, metadata)
            return write_at
        events = adapter_events(tracked.adapter.status, status, readiness.cause)
        self._context.statuses.submit(StatusUpdate(kinds.ADAPTER, metadata, status, events, self._enqueue))
        return math.inf


def _write_at(tracked: TrackedAdapter, status: AdapterStatus) -> float:
    """When to write `status`: 0 for at once, and infinity if it is stored already."""
    stored = tracked.adapter.status
    if status == stored:
        return math.inf
    # `Serving` turning false is never deferred: the status must not claim that requests are served.
    was_serving, is_serving = (is_condition_true(one.conditions, "Serving") for one in (stored, status))
    if tracked.transient_since is not None and (is_serving or not was_serving):
        return tracked.transient_since + _TRANSIENT_SECONDS
    only_pods_changed = status == stored.model_copy(update={"pods": status.pods})
    return tracked.updated_at + _POD_LIST_SECONDS if only_pods_changed else 0
