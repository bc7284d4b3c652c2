"""The LoRAAdapters that name one deployment: what is remembered of each, and its status."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lorakeet_operator import kinds
from lorakeet_operator.plan.adapter_status import Surroundings, Verdict, adapter_status, judge
from lorakeet_operator.plan.conditions import Cause, find, holds
from lorakeet_operator.plan.revisions import Revisions, seniority
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key, version_of
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.statuses import Update
from lorakeet_operator.resources.adapter import AdapterStatus, Checked, LoRAAdapter

_BRIEF_SECONDS = 2
"""A wait shorter than this is not reported, so that most adapters take one write."""
_BRIEF_WAITS = ("Checking", "Publishing")
_HOLDERS_SECONDS = 30
"""The least time between writes that change only the list of pods."""


@dataclass
class Member:
    adapter: LoRAAdapter
    stable: Checked | None
    """Ahead of the status while a write is on its way, and read from it when the operator starts."""
    canary: Checked | None
    changed_at: float | None = None
    """When the present spec was first seen, until it is Ready."""
    waiting_since: float | None = None
    seen_at: float = 0
    """When the object last changed."""
    seniority: tuple[str, int] = ("", 0)
    settled: Revisions | None = None
    """What was chosen for this version of the object, if that left nothing to wait for or to mend."""
    reported: Verdict | None = None
    """What the stored status says, while `settled` stands."""

    def take(self, revisions: Revisions) -> None:
        self.stable, self.canary = revisions.stable.checked, revisions.canary.checked
        self.settled, self.reported = None if revisions.problem else revisions, None


class Roster:
    def __init__(self, context: Context, deployment: Key, wake: Callable[[], None]) -> None:
        self._context = context
        self._deployment = deployment
        self._wake = wake
        self._members: dict[str, Member] = {}

    def read(self, now: float) -> list[Member]:
        """Oldest first. Parses only what has changed."""
        members = {}
        for body in self._context.cache.group(kinds.ADAPTER, self._deployment):
            if "deletionTimestamp" in body["metadata"]:
                continue
            member = self._members.get(body["metadata"]["uid"])
            if member is None or member.adapter.metadata.resource_version != version_of(body):
                adapter = LoRAAdapter.model_validate(body)
                member = member or Member(adapter, adapter.status.stable, adapter.status.canary)
                member.adapter, member.seen_at, member.seniority = adapter, now, seniority(adapter)
                member.settled = None
                if adapter.status.observed_generation != adapter.metadata.generation:
                    member.changed_at = member.changed_at or now
            members[member.adapter.metadata.uid] = member
        for gone in self._members.keys() - members.keys():
            self._context.statuses.withdraw(kinds.ADAPTER, self._members[gone].adapter.metadata)
        self._members = members
        return sorted(members.values(), key=lambda member: member.seniority)

    def report(self, adapters: Iterable[Revisions], around: Surroundings, now: float) -> float:
        """Offers each status that differs, and says when one that was held back is due."""
        states = Counter(ready=0, pending=0, failed=0)
        again = math.inf
        for revisions in adapters:
            member = self._members[revisions.adapter.metadata.uid]
            verdict = judge(revisions, around)
            states["ready" if verdict.ready else "failed" if verdict.cause.fault else "pending"] += 1
            if revisions is not member.settled or verdict != member.reported:
                again = min(again, self._offer(member, revisions, verdict, now))
        for state, count in states.items():
            metrics.ADAPTERS.labels(*self._deployment, state).set(count)
        return again

    def _offer(self, member: Member, revisions: Revisions, verdict: Verdict, now: float) -> float:
        status, metadata = adapter_status(revisions, verdict, now), member.adapter.metadata
        if verdict.ready and member.changed_at is not None:
            metrics.ADAPTER_READY_SECONDS.observe(now - member.changed_at)
            member.changed_at = None
        waits = verdict.cause.reason in _BRIEF_WAITS
        member.waiting_since = (member.waiting_since or now) if waits else None
        due = _due(member, status)
        member.reported = verdict if due == math.inf else None
        if now < due:
            self._context.statuses.withdraw(kinds.ADAPTER, metadata)
            return due
        events = _events(member.adapter.status, status, verdict.cause)
        self._context.statuses.offer(Update(kinds.ADAPTER, metadata, status, events, self._wake))
        return math.inf


def _due(member: Member, status: AdapterStatus) -> float:
    before = member.adapter.status
    if status == before:
        return math.inf
    # A status that says Serving must not outlast the fact, however briefly.
    stops = holds(before.conditions, "Serving") and not holds(status.conditions, "Serving")
    if member.waiting_since is not None and not stops:
        return member.waiting_since + _BRIEF_SECONDS
    only_holders = status == before.model_copy(update={"pods": status.pods})
    return member.seen_at + _HOLDERS_SECONDS if only_holders else 0


def _events(before: AdapterStatus, status: AdapterStatus, cause: Cause) -> list[Cause]:
    was = find(before.conditions, "Ready")
    if cause.reason in _BRIEF_WAITS or (
        was and was.reason == cause.reason and before.revision == status.revision
    ):
        return []
    if holds(status.conditions, "Ready"):
        return [Cause(cause.reason, f"Revision {status.revision} is served as {status.served_name}.", False)]
    return [cause]
