"""A change of base model: whether the roll may go on, and which adapters switch with it.

Until a pod of the new base is ready, adapters are admitted on the old one, and its pods check each of them
against the new base's config. Meanwhile the servers' Deployment keeps its old pod template.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorakeet.common import preflight
from lorakeet_operator.plan import faults
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.checks import BASE_UNUSABLE, SHAPES_ONLY, CheckRequest, NewBase, recheck
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.grants import vouched
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.revisions import Revisions, Track
from lorakeet_operator.render.secrets import OldBase, StoredCatalog
from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import CheckedRevision, LoRAAdapter
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json

_MAX_NAMED = 10
_OLD_PODS_SERVE = "The old pods serve on."
_OR_PROCEED = "or set onIncompatibleAdapters to Proceed."

Outcomes = Mapping[CheckRequest, CheckedRevision | Cause]
"""Of one adapter's checks against the new base. One that has not ended yet is absent."""


def base_key_of(template: Json) -> str:
    return str(template["metadata"].get("annotations", {}).get(names.BASE_ANNOTATION, ""))


def old_base(
    key: str, stored: OldBase | None, template: Json | None, pinned: Collection[str], servers: list[ServerPod]
) -> OldBase | None:
    """The base that still serves in place of the spec's (`key`), or None if no change is under way.

    `template` is that of the live Deployment. `pinned` has the keys of the bases that some pod has loaded.
    """
    ready = [one.base_key for one in sorted(servers, key=lambda one: one.created) if one.ready]
    serving = ready[-1] if ready else stored.key if stored else template and base_key_of(template)
    if key in ready or key == serving or serving not in pinned:
        return None
    if stored and stored.key == serving:
        return stored
    return OldBase(key=str(serving), template=template) if template else None


def staged_revisions(
    stored: StoredCatalog, adapter: LoRAAdapter, access: Access, last: CheckedRevision | None
) -> list[CheckedRevision]:
    """What the stored catalog has new pods serve for this adapter, where old pods serve something else.

    Their rank and size are taken from `last`, until a new pod has checked them.
    """
    if last is None or stored.old_revision not in stored.catalog.by_base:
        return []
    name = access.served_name(adapter)
    old, new = stored.entries.get(name), stored.newest_entries.get(name)
    if old is None or new is None or new.tenant != access.tenant_name:
        return []
    same = {"secret_name": adapter.secret_name, "refresh": adapter.metadata.refresh, "warnings": None}
    same |= {"checked_on": SHAPES_ONLY, "base_revision": None}
    staged = (
        last.model_copy(update=same | {"source": one.source} | one.pin.model_dump())
        for one in new.versions
        if one not in old.versions
    )
    return [one for one in staged if vouched(one, access, new, stored.catalog.tenancy) is one]


@dataclass
class Fitness:
    """How one served adapter stands with the new base."""

    checks: list[CheckRequest] = field(default_factory=list)
    on_new_base: list[CheckedRevision] = field(default_factory=list)
    """What new pods are to serve. It differs from what old pods serve if an edit fits only the new base."""
    misfit: Cause | None = None
    failure: Cause | None = None
    """Why a check gave no verdict."""
    pending: bool = False


def assess_fitness(
    revisions: Revisions, base: NewBase, outcomes: Outcomes, staged: Sequence[CheckedRevision]
) -> Fitness:
    """`staged` is what the stored catalog has for new pods. It stands until the checks say otherwise."""
    fitness = Fitness()

    def outcome(check: CheckRequest) -> CheckedRevision | Cause | None:
        fitness.checks.append(check := replace(check, base=None, new_base=base))
        fitness.pending |= check not in outcomes
        return outcomes.get(check)

    def assess(track: Track, served: CheckedRevision, label: str) -> CheckedRevision:
        wanted = track.wanted
        earlier = next((one for one in staged if wanted and wanted.accepts(one)), None)
        verdict = outcome(recheck(served, revisions.access, None))
        # Bytes that no pod and no source has are served on neither base.
        if isinstance(verdict, CheckedRevision) or (verdict and verdict.reason == "RevisionLost"):
            return served
        if verdict is None or verdict.reason != "InvalidAdapter":
            fitness.failure = fitness.failure or verdict
            return earlier or served
        successor = (outcome(wanted) or earlier) if wanted else None
        if isinstance(successor, CheckedRevision):
            return successor
        edit = f" Its edited source cannot take over: {successor.message}" if successor else ""
        fitness.misfit = fitness.misfit or Cause(
            "IncompatibleWithNewBase",
            f"{label} does not fit the deployment's new base model: {verdict.message[:400].rstrip('.')}. "
            f"Delete it, or edit it to a source that fits.{edit}",
        )
        return served

    tracks = ((revisions.stable, "It"), (revisions.canary, "Its canary"))
    for (track, label), served in zip(tracks, revisions.served, strict=False):
        fitness.on_new_base.append(assess(track, served, label))
    return fitness


def hold_cause(
    deployment: InferenceDeployment, adapters: Mapping[str, Fitness], old_pods: list[ServerPod], begun: bool
) -> Cause | None:
    """Why the old pod template must stay, or None if the roll may go on.

    `adapters` are by the name to show. `begun` says that the Deployment has the new template already: then
    only an adapter that is known not to fit takes it back, and only while an old pod is left to serve it.
    """
    blocks = deployment.spec.on_incompatible_adapters == "Block"
    ready = [pod for pod in old_pods if pod.ready]
    misfits = [name for name, one in adapters.items() if one.misfit]
    if blocks and misfits and (ready or not begun):
        return Cause(
            "IncompatibleAdapters",
            f"The new base model does not fit {_listed(misfits)}. {_OLD_PODS_SERVE} "
            f"Delete those, edit them to sources that fit, {_OR_PROCEED}",
        )
    nothing_serves = not ready and (
        not deployment.spec.max_replicas or faults.first_fault([], [*old_pods], {})
    )
    if begun or nothing_serves:
        return None
    pending = any(one.pending for one in adapters.values())
    failures = {name: one.failure for name, one in adapters.items() if one.failure}
    if pending and ready and all(pod.report and not pod.knows(preflight.FEATURE) for pod in ready):
        message = (
            f"The pods are of a release that cannot check adapters against another base. {_OLD_PODS_SERVE} "
            f"Put spec.model back and roll to a newer image first, {_OR_PROCEED}"
        )
        return Cause("AdaptersNotChecked", message) if blocks else None
    if unusable := next((one for one in failures.values() if one.reason == BASE_UNUSABLE), None):
        message = (
            f"The old pods cannot use the new base model's config: {unusable.message[:600].rstrip('.')}. "
            f"{_OLD_PODS_SERVE} Correct spec.model. If it needs another image or identity, "
            f"roll to that first, {_OR_PROCEED}"
        )
        return Cause(BASE_UNUSABLE, message) if blocks else None
    if pending:
        return Cause("CheckingAdapters", "Checking every served adapter against the new base model.", False)
    if blocks and failures:
        return Cause(
            "AdaptersNotChecked",
            f"{_listed(failures)} could not be checked against the new base model, and will be tried again: "
            f"{failures[min(failures)].message[:300]} {_OLD_PODS_SERVE} Wait, delete those, {_OR_PROCEED}",
        )
    return None


def _listed(adapters: Collection[str]) -> str:
    named = sorted(adapters)[:_MAX_NAMED]
    while len(named) > 1 and sum(map(len, named)) > 400:
        named.pop()
    more = len(adapters) - len(named)
    return f"LoRAAdapter {', '.join(named)}" + (f" and {more} more" if more else "")
