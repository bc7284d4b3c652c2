"""What a LoRAAdapter's status should say."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from lorakeet.common.catalog import Entry, Refusal
from lorakeet_operator.plan import catalog
from lorakeet_operator.plan.access import Access, claim_of, redact
from lorakeet_operator.plan.conditions import IF_IT_LASTS, Cause, condition
from lorakeet_operator.plan.pods import Server
from lorakeet_operator.plan.propagation import Propagation
from lorakeet_operator.plan.revisions import Revisions
from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import AdapterStatus, Checked

MAX_LISTED_PODS = 8

_SERVED = Cause("Served", "Requests for it are served.", fault=False)
_PUBLISHING = Cause(
    "Publishing", f"It has passed its check. Waiting for every ready pod to learn of it. {IF_IT_LASTS}", False
)
_REFRESH = f"To take what the source holds now, give the annotation {names.REFRESH_ANNOTATION} a new value."


@dataclass(frozen=True)
class StatusContext:
    """What holds for all of a deployment's adapters."""

    access: Access
    outage: Cause | None
    """Why no request to the deployment's URL is served."""
    unpublished: Cause | None = None
    """Why the catalog could not be stored."""
    ready: list[Server] = field(default_factory=list)
    holders: Mapping[str, list[str]] = field(default_factory=dict)
    entries: Mapping[str, Entry] = field(default_factory=dict)
    propagations: Mapping[str, Propagation] = field(default_factory=dict)
    claim_faults: Mapping[str, Cause] = field(default_factory=dict)

    @cached_property
    def failures(self) -> dict[str, tuple[str, Refusal]]:
        """By revision, a ready pod that cannot load it."""
        return {
            revision: (server.name, refusal)
            for server in self.ready
            if server.report
            for revision, refusal in server.report.failed.items()
        }

    @cached_property
    def unmounted(self) -> set[str]:
        """Claims that the spec names, and that some ready pod is too old to have."""
        return {claim for claim in self.access.claims for one in self.ready if claim not in one.claims}


class Readiness(NamedTuple):
    """What a status takes from an adapter's surroundings. It is cheap, and a status is not."""

    ready: bool
    cause: Cause
    unserved: Cause | None
    warm_replicas: int
    pods: list[str]


def assess_readiness(revisions: Revisions, status_context: StatusContext) -> Readiness:
    adapter, served = revisions.adapter, revisions.served
    entry = status_context.entries.get(adapter.served_name) if served else None
    unserved = _unserved(revisions, entry, status_context)
    unready = _unready(revisions, unserved, status_context)
    holders = status_context.holders.get(served[0].revision, []) if entry else []
    warm = [pod for pod in entry.warm_on if pod in holders] if entry else []
    cause = unready or _served(adapter.spec.warm_replicas, entry, len(status_context.ready))
    pods = list(dict.fromkeys(warm + holders))[:MAX_LISTED_PODS]
    return Readiness(unready is None, cause, unserved, len(warm), pods)


def adapter_status(revisions: Revisions, readiness: Readiness, now: float) -> AdapterStatus:
    adapter, stable = revisions.adapter, revisions.stable.checked
    generation, before = adapter.metadata.generation, adapter.status.conditions
    return AdapterStatus(
        observed_generation=generation,
        served_name=adapter.served_name,
        revision=stable.revision if stable else None,
        rank=stable.rank if stable else None,
        stable=stable,
        canary=revisions.canary.checked,
        warm_replicas=readiness.warm_replicas,
        pods=readiness.pods,
        conditions=[
            condition("Ready", readiness.ready, readiness.cause, generation, before, now),
            condition(
                "Serving", not readiness.unserved, readiness.unserved or _SERVED, generation, before, now
            ),
        ],
    )


def explain(reason: str, message: str) -> Cause:
    """A pod's refusal, with the way out that a resource has."""
    return Cause(reason, f"{message} {_REFRESH}" if reason == "RevisionLost" else message)


def _unserved(revisions: Revisions, entry: Entry | None, status_context: StatusContext) -> Cause | None:
    """Why a request for the name may fail now."""
    problem = revisions.stable.problem
    if not revisions.served and problem and problem.fault:
        return problem
    if status_context.outage or not revisions.served:
        return status_context.outage or problem
    if entry is None:
        return status_context.unpublished or catalog.FULL
    if not status_context.propagations[entry.name].named:
        return _PUBLISHING
    return next((fault for one in revisions.served if (fault := _pod_fault(one, status_context))), None)


def _unready(revisions: Revisions, unserved: Cause | None, status_context: StatusContext) -> Cause | None:
    """Why what is served is not, or may not stay, what the spec asks for."""
    problem = revisions.problem
    claims = (claim_of(checked.source) or "" for checked in revisions.served)
    claim_fault = next(
        (status_context.claim_faults[one] for one in claims if one in status_context.claim_faults), None
    )
    if problem and unserved is None:
        note = f" Meanwhile revision {revisions.served[0].revision} keeps serving."
        return replace(problem, message=problem.message[:800] + note)
    if problem and problem.fault:
        return problem
    if cause := claim_fault or unserved:
        return cause
    name = revisions.adapter.served_name
    if status_context.entries[name].revisions != [checked.revision for checked in revisions.served]:
        return status_context.unpublished
    return None if status_context.propagations[name].current else _PUBLISHING


def _pod_fault(checked: Checked, status_context: StatusContext) -> Cause | None:
    if (claim := claim_of(checked.source)) in status_context.unmounted:
        return Cause("Publishing", f"Waiting for every pod to mount claim {claim}.", fault=False)
    if failure := status_context.failures.get(checked.revision):
        pod, refusal = failure
        why = redact(refusal.message, status_context.access.credentials(checked.secret_name))
        return explain(refusal.reason, f"Pod {pod} cannot load it: {why}")
    return None


def _served(wanted: int, entry: Entry | None, pods: int) -> Cause:
    if entry is None or len(entry.warm_on) >= min(wanted, pods):
        return _SERVED
    return replace(
        _SERVED,
        message=f"{_SERVED.message} Fewer pods than warmReplicas have room to keep it in memory: "
        "raise the deployment's spec.adapters.hostMemory.",
    )
