"""The LoRAAdapters that name one deployment: what is remembered of each, and its status."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lorakeet_operator import kinds
from lorakeet_operator.plan.adapter_status import Readiness, StatusContext, adapter_status, assess_readiness
from lorakeet_operator.plan.conditions import Cause, find, holds
from lorakeet_operator.plan.revisions import Revisions, creation_order
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key, version_of
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.status_writer import Update
from lorakeet_operator.resources.adapter import AdapterStatus, Checked, LoRAAdapter

_BRIEF_SECONDS = 2
"""A wait shorter than this is not reported, so that most adapters take one write."""
_BRIEF_WAITS = ("Checking", "Publishing")
_HOLDERS_SECONDS = 30
"""The least time between writes that change only the list of pods."""


@dataclass
class TrackedAdapter:
    adapter: LoRAAdapter
    stable: Checked | None
    """Ahead of the status while a write is on its way, and read from it when the operator starts."""
    canary: Checked | None
    changed_at: float | None = None
    """When the present spec was first seen, until it is Ready."""
    waiting_since: float | None = None
    seen_at: float = 0
    """When the object last changed."""
    creation_order: tuple[str, int] = ("", 0)
    settled: Revisions | None = None
    """What was chosen for this version of the object, if that left nothing to wait for or to mend."""
    reported: Readiness | None = None
    """What the stored status says, while `settled` stands."""

    def take(self, revisions: Revisions) -> None:
        self.stable, self.canary = revisions.stable.checked, revisions.canary.checked
        self.settled, self.reported = None if revisions.problem else revisions, None


class AdapterStatusTracker:
    def __init__(self, context: Context, deployment: Key, wake: Callable[[], None]) -> None:
        self._context = context
        self._deployment = deployment
        self._wake = wake
        self._tracked: dict[str, TrackedAdapter] = {}

    def read(self, now: float) -> list[TrackedAdapter]:
        """Oldest first. Parses only what has changed."""
        all_tracked = {}
        for body in self._context.cache.group(kinds.ADAPTER, self._deployment):
            if "deletionTimestamp" in body["metadata"]:
                continue
            tracked = self._tracked.get(body["metadata"]["uid"])
            if tracked is None or tracked.adapter.metadata.resource_version != version_of(body):
                adapter = LoRAAdapter.model_validate(body)
                tracked = tracked or TrackedAdapter(adapter, adapter.status.stable, adapter.status.canary)
                tracked.adapter, tracked.seen_at, tracked.creation_order = (
                    adapter,
                    now,
                    creation_order(adapter),
                )
                tracked.settled = None
                if adapter.status.observed_generation != adapter.metadata.generation:
                    tracked.changed_at = tracked.changed_at or now
            all_tracked[tracked.adapter.metadata.uid] = tracked
        for gone in self._tracked.keys() - all_tracked.keys():
            self._context.statuses.withdraw(kinds.ADAPTER, self._tracked[gone].adapter.metadata)
        self._tracked = all_tracked
        return sorted(all_tracked.values(), key=lambda tracked: tracked.creation_order)

    def report(self, adapters: Iterable[Revisions], status_context: StatusContext, now: float) -> float:
        """Offers each status that differs, and says when one that was held back is due."""
        states = Counter(ready=0, pending=0, failed=0)
        again = math.inf
        for revisions in adapters:
            tracked = self._tracked[revisions.adapter.metadata.uid]
            readiness = assess_readiness(revisions, status_context)
            states["ready" if readiness.ready else "failed" if readiness.cause.fault else "pending"] += 1
            if revisions is not tracked.settled or readiness != tracked.reported:
                again = min(again, self._offer(tracked, revisions, readiness, now))
        for state, count in states.items():
            metrics.ADAPTERS.labels(*self._deployment, state).set(count)
        return again

    def _offer(
        self, tracked: TrackedAdapter, revisions: Revisions, readiness: Readiness, now: float
    ) -> float:
        status, metadata = adapter_status(revisions, readiness, now), tracked.adapter.metadata
        if readiness.ready and tracked.changed_at is not None:
            metrics.ADAPTER_READY_SECONDS.observe(now - tracked.changed_at)
            tracked.changed_at = None
        waits = readiness.cause.reason in _BRIEF_WAITS
        tracked.waiting_since = (tracked.waiting_since or now) if waits else None
        due = _due(tracked, status)
        tracked.reported = readiness if due == math.inf else None
        if now < due:
            self._context.statuses.withdraw(kinds.ADAPTER, metadata)
            return due
        events = _events(tracked.adapter.status, status, readiness.cause)
        self._context.statuses.offer(Update(kinds.ADAPTER, metadata, status, events, self._wake))
        return math.inf


def _due(tracked: TrackedAdapter, status: AdapterStatus) -> float:
    before = tracked.adapter.status
    if status == before:
        return math.inf
    # A status that says Serving must not outlast the fact, however briefly.
    stops = holds(before.conditions, "Serving") and not holds(status.conditions, "Serving")
    if tracked.waiting_since is not None and not stops:
        return tracked.waiting_since + _BRIEF_SECONDS
    only_holders = status == before.model_copy(update={"pods": status.pods})
    return tracked.seen_at + _HOLDERS_SECONDS if only_holders else 0


def _events(before: AdapterStatus, status: AdapterStatus, cause: Cause) -> list[Cause]:
    was = find(before.conditions, "Ready")
    if cause.reason in _BRIEF_WAITS or (
        was and was.reason == cause.reason and before.revision == status.revision
    ):
        return []
    if holds(status.conditions, "Ready"):
        return [Cause(cause.reason, f"Revision {status.revision} is served as {status.served_name}.", False)]
    return [cause]
