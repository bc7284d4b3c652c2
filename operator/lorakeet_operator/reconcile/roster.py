"""The LoRAAdapters that name one deployment: what is remembered of each, and its status."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lorakeet_operator import kinds
from lorakeet_operator.plan.adapter_status import Surroundings, adapter_status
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
                member.adapter, member.seen_at = adapter, now
                if adapter.status.observed_generation != adapter.metadata.generation:
                    member.changed_at = member.changed_at or now
            members[member.adapter.metadata.uid] = member
        for gone in self._members.keys() - members.keys():
            self._context.statuses.withdraw(kinds.ADAPTER, self._members[gone].adapter.metadata)
        self._members = members
        return sorted(members.values(), key=lambda member: seniority(member.adapter))

    def report(self, adapters: Iterable[Revisions], around: Surroundings, now: float) -> float:
        """Offers each status that differs, and says when one that was held back is due."""
        states = Counter(ready=0, pending=0, failed=0)
        again = math.inf
        for revisions in adapters:
            member = self._members[revisions.adapter.metadata.uid]
            status, cause = adapter_status(revisions, around, now)
            ready = holds(status.conditions, "Ready")
            states["ready" if ready else "failed" if cause.fault else "pending"] += 1
            if ready and member.changed_at is not None:
                metrics.ADAPTER_READY_SECONDS.observe(now - member.changed_at)
                member.changed_at = None
            member.waiting_since = (member.waiting_since or now) if cause.reason in _BRIEF_WAITS else None
            due = _due(member, status)
            if now < due:
                again = min(again, due)
                self._context.statuses.withdraw(kinds.ADAPTER, member.adapter.metadata)
            else:
                events = _events(member.adapter.status, status, cause)
                update = Update(kinds.ADAPTER, member.adapter.metadata, status, events, self._wake)
                self._context.statuses.offer(update)
        for state, count in states.items():
            metrics.ADAPTERS.labels(*self._deployment, state).set(count)
        return again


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
