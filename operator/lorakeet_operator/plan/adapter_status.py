"""Computes a LoRAAdapter's status."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from lorakeet.common.catalog import Entry, Refusal
from lorakeet_operator.plan import catalog
from lorakeet_operator.plan.access import Access, claim_of, redact
from lorakeet_operator.plan.base_change import Fitness
from lorakeet_operator.plan.checks import refusal_cause
from lorakeet_operator.plan.conditions import SEE_PROGRESSING, Cause, build_condition, kstatus, timestamp
from lorakeet_operator.plan.grants import NOT_GRANTED
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.propagation import Propagation
from lorakeet_operator.plan.revisions import Revisions
from lorakeet_operator.resources.adapter import AdapterStatus, CheckedRevision, PastRevision

MAX_LISTED_PODS = 8
MAX_HISTORY = 5
TRANSIENT_REASONS = ("Checking", "Publishing")
"""States that every adapter passes through. They cause no event, and reach the status only if they last."""

_SERVED = Cause("Served", "Requests for it are served.", fault=False)
_PUBLISHING = Cause(
    "Publishing",
    f"It has passed its check. Waiting for every ready pod to learn of it. {SEE_PROGRESSING}",
    False,
)
_OUTDATED = Cause(
    "Publishing", "Waiting for the deployment's pods to be replaced by a release that knows tenants.", False
)
_WAITING_FOR_BASE = Cause(
    "WaitingForNewBase",
    "Its source fits only the base model that the deployment is changing to, and will be served with that.",
    fault=False,
)
FOLLOWING = Cause("Listing", "The source is listed every spec.refreshSeconds.", fault=False)


@dataclass(frozen=True)
class StatusContext:
    """The deployment-wide state that every adapter's status depends on."""

    outage: Cause | None
    """Why no request to the deployment's URL is served."""
    publish_error: Cause | None = None
    """Why the catalog could not be stored."""
    ready: list[ServerPod] = field(default_factory=list)
    pods_by_revision: Mapping[str, list[str]] = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)
    propagations: Mapping[str, Propagation] = field(default_factory=dict)
    claims: Collection[str] = ()
    claim_faults: Mapping[str, Cause] = field(default_factory=dict)
    needs_tenant_key: bool = False
    """No key reaches everything, so a pod that knows no tenants gets no adapter at all."""
    fitness: Mapping[str, Fitness] = field(default_factory=dict)
    """By UID, while the base model is changing."""
    following: Mapping[str, Cause] = field(default_factory=dict)
    """By UID, for the adapters whose sources are followed."""

    @cached_property
    def failures(self) -> dict[tuple[str, str], tuple[str, Refusal]]:
        """For each tenant and revision that fails to load, one ready pod where it fails, and why."""
        return {
            (tenant, revision): (server.name, refusal)
            for server in self.ready
            if server.report
            for tenant, failed in (server.report.failed_by_tenant | {"": server.report.failed}).items()
            for revision, refusal in failed.items()
        }

    @cached_property
    def unmounted(self) -> set[str]:
        """Claims in the spec that some ready pod does not mount, because it predates the change."""
        return {claim for claim in self.claims for one in self.ready if claim not in one.claims}

    @cached_property
    def has_outdated_pod(self) -> bool:
        """Some ready pod is of a release that knows no tenants."""
        return any(one.report and not one.knows("tenants") for one in self.ready)


class Readiness(NamedTuple):
    """The parts of a status that depend on pods. Cheap to compute and compare, so that the full status is
    built only when they change.
    """

    ready: bool
    cause: Cause
    not_serving: Cause | None
    warm_replicas: int
    pods: list[str]
    canary_percent: int | None
    following: Cause | None
    misfit: Cause | None


def assess_readiness(revisions: Revisions, status_context: StatusContext) -> Readiness:
    adapter, served = revisions.adapter, revisions.served
    entry = status_context.entries.get(revisions.name) if served else None
    not_serving = _not_serving_cause(revisions, entry, status_context)
    not_ready = _not_ready_cause(revisions, not_serving, status_context)
    fitness = status_context.fitness.get(adapter.metadata.uid)
    if fitness and not (fitness.misfit or fitness.failure) and fitness.on_new_base != served:
        not_ready = _WAITING_FOR_BASE
    holders = status_context.pods_by_revision.get(served[0].revision, []) if entry else []
    warm = [pod for pod in entry.warm_on if pod in holders] if entry else []
    cause = not_ready or _served_cause(adapter.spec.warm_replicas, entry, len(status_context.ready))
    if not_ready is None and (warnings := [text for one in served for text in one.warnings or ()]):
        cause = replace(cause, message=f"{cause.message} Warning: {' '.join(dict.fromkeys(warnings))}")
    pods = list(dict.fromkeys(warm + holders))[:MAX_LISTED_PODS]
    return Readiness(
        ready=not_ready is None,
        cause=cause,
        not_serving=not_serving,
        warm_replicas=len(warm),
        pods=pods,
        canary_percent=entry.canary_percent if entry and entry.canary else None,
        following=status_context.following.get(adapter.metadata.uid),
        misfit=fitness.misfit if fitness else None,
    )


def adapter_status(revisions: Revisions, readiness: Readiness, now: float) -> AdapterStatus:
    adapter, stable = revisions.adapter, revisions.stable.checked
    generation, before = adapter.metadata.generation, adapter.status.conditions
    conditions = {
        "Ready": (readiness.ready, readiness.cause),
        "Serving": (not readiness.not_serving, readiness.not_serving or _SERVED),
    }
    if readiness.following:
        conditions["Following"] = (not readiness.following.fault, readiness.following)
    if readiness.misfit:
        conditions["FitsNewBase"] = (False, readiness.misfit)
    conditions |= kstatus(None if readiness.ready else readiness.cause)
    return AdapterStatus(
        observed_generation=generation,
        served_name=None if revisions.stable.problem is NOT_GRANTED else revisions.name,
        tenant=revisions.access.tenant_name or None,
        revision=stable.revision if stable else None,
        rank=stable.rank if stable else None,
        stable=stable,
        canary=revisions.canary.checked,
        warm_replicas=readiness.warm_replicas,
        pods=readiness.pods,
        canary_percent=readiness.canary_percent,
        history=_history(adapter.status, stable, now),
        conditions=[
            build_condition(name, value, cause, generation, before, now)
            for name, (value, cause) in conditions.items()
        ],
    )


def _history(before: AdapterStatus, stable: CheckedRevision | None, now: float) -> list[PastRevision] | None:
    history, last = before.history or [], before.stable
    if last and stable and last.revision != stable.revision:
        replaced = PastRevision(
            source=last.source, revision=last.revision, locator=last.locator, replaced_at=timestamp(now)
        )
        history = [replaced, *(one for one in history if one.revision != stable.revision)]
    return history[:MAX_HISTORY] or None


def _not_serving_cause(
    revisions: Revisions, entry: Entry | None, status_context: StatusContext
) -> Cause | None:
    """Why `Serving` is false: a request for the served name may fail now. None if it is true."""
    problem = revisions.stable.problem
    if not revisions.served and problem and problem.fault:
        return problem
    if status_context.has_outdated_pod and (revisions.access.tenant or status_context.needs_tenant_key):
        return _OUTDATED
    if status_context.outage or not revisions.served:
        return status_context.outage or problem
    if entry is None:
        return status_context.publish_error or catalog.FULL
    if not status_context.propagations[entry.name].name_known:
        return _PUBLISHING
    faults = (_pod_fault(one, revisions.access, status_context) for one in revisions.served)
    return next(filter(None, faults), None)


def _not_ready_cause(
    revisions: Revisions, not_serving: Cause | None, status_context: StatusContext
) -> Cause | None:
    """Why `Ready` is false: the revision served is not the spec's, or is at risk. None if it is true."""
    problem = revisions.problem
    claims = (claim_of(checked.source) or "" for checked in revisions.served)
    claim_fault = next(
        (status_context.claim_faults[one] for one in claims if one in status_context.claim_faults), None
    )
    if problem and not_serving is None:
        note = f" Meanwhile revision {revisions.served[0].revision} keeps serving."
        return replace(problem, message=problem.message[:800] + note)
    if problem and problem.fault:
        return problem
    if cause := claim_fault or not_serving:
        return cause
    name = revisions.name
    if status_context.entries[name].revisions != [checked.revision for checked in revisions.served]:
        return status_context.publish_error
    return None if status_context.propagations[name].up_to_date else _PUBLISHING


def _pod_fault(checked: CheckedRevision, access: Access, status_context: StatusContext) -> Cause | None:
    if (claim := claim_of(checked.source)) in status_context.unmounted:
        return Cause("Publishing", f"Waiting for every pod to mount claim {claim}.", fault=False)
    if failure := status_context.failures.get((access.tenant_name, checked.revision)):
        pod, refusal = failure
        why = redact(refusal.message, access.credentials(checked.secret_name))
        return refusal_cause(refusal.reason, f"Pod {pod} cannot load it: {why}")
    return None


def _served_cause(wanted: int, entry: Entry | None, pods: int) -> Cause:
    message = _SERVED.message
    if entry and entry.canary:
        message += (
            f" A canary, revision {entry.canary.pin.revision}, answers {entry.canary_percent}% of them."
        )
    if entry and len(entry.warm_on) < min(wanted, pods):
        message += (
            " Fewer pods than warmReplicas have room to keep it in memory: "
            "raise the deployment's spec.adapters.hostMemory."
        )
    return _SERVED if message is _SERVED.message else replace(_SERVED, message=message)
