"""Computes a LoRAAdapter's status."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from lorakeet.common.catalog import Entry, Refusal
from lorakeet_operator.plan import catalog
from lorakeet_operator.plan.access import Access, claim_of, redact
from lorakeet_operator.plan.conditions import SEE_PROGRESSING, Cause, build_condition
from lorakeet_operator.plan.grants import NOT_GRANTED
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.propagation import Propagation
from lorakeet_operator.plan.revisions import Revisions
from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import AdapterStatus, CheckedRevision

MAX_LISTED_PODS = 8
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
_REFRESH = f"To take what the source holds now, give the annotation {names.REFRESH_ANNOTATION} a new value."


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


def assess_readiness(revisions: Revisions, status_context: StatusContext) -> Readiness:
    adapter, served = revisions.adapter, revisions.served
    entry = status_context.entries.get(revisions.name) if served else None
    not_serving = _not_serving_cause(revisions, entry, status_context)
    not_ready = _not_ready_cause(revisions, not_serving, status_context)
    holders = status_context.pods_by_revision.get(served[0].revision, []) if entry else []
    warm = [pod for pod in entry.warm_on if pod in holders] if entry else []
    cause = not_ready or _served_cause(adapter.spec.warm_replicas, entry, len(status_context.ready))
    if not_ready is None and (warnings := [text for one in served for text in one.warnings or ()]):
        cause = replace(cause, message=f"{cause.message} Warning: {' '.join(dict.fromkeys(warnings))}")
    pods = list(dict.fromkeys(warm + holders))[:MAX_LISTED_PODS]
    return Readiness(not_ready is None, cause, not_serving, len(warm), pods)


def adapter_status(revisions: Revisions, readiness: Readiness, now: float) -> AdapterStatus:
    adapter, stable = revisions.adapter, revisions.stable.checked
    generation, before = adapter.metadata.generation, adapter.status.conditions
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
        conditions=[
            build_condition("Ready", readiness.ready, readiness.cause, generation, before, now),
            build_condition(
                "Serving",
                not readiness.not_serving,
                readiness.not_serving or _SERVED,
                generation,
                before,
                now,
            ),
        ],
    )


def refusal_cause(reason: str, message: str) -> Cause:
    """Turns a pod's refusal into a condition's cause, adding the remedy that applies to a resource."""
    return Cause(reason, f"{message} {_REFRESH}" if reason == "RevisionLost" else message)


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
    if entry is None or len(entry.warm_on) >= min(wanted, pods):
        return _SERVED
    return replace(
        _SERVED,
        message=f"{_SERVED.message} Fewer pods than warmReplicas have room to keep it in memory: "
        "raise the deployment's spec.adapters.hostMemory.",
    )
