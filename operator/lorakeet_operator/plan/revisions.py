"""Selects the revisions that an adapter serves now, and the checks that must pass before they change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorakeet.common.catalog import Credentials
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.checks import Base, CheckRequest, check_of, recheck, source_identity
from lorakeet_operator.plan.conditions import SEE_PROGRESSING, Cause, is_condition_true
from lorakeet_operator.resources.adapter import CheckedRevision, LoRAAdapter

CHECKING = Cause(
    "Checking", f"Waiting for a pod to fetch it and check it against the base model. {SEE_PROGRESSING}", False
)
_PASSING_FAULTS = ("SourceUnavailable", "CheckFailed")


@dataclass(frozen=True)
class Track:
    """The stable or the canary side of an adapter."""

    checked: CheckedRevision | None
    """The last good revision, which may be of an earlier spec."""
    servable: bool = False
    problem: Cause | None = None
    """Why `checked` is not what the spec asks for, on the present base."""
    checks: tuple[CheckRequest, ...] = ()
    wanted: CheckRequest | None = None
    """That one of `checks` which is of the spec's source, if that is not the source of `checked`."""


@dataclass(frozen=True)
class Revisions:
    adapter: LoRAAdapter
    access: Access
    stable: Track
    canary: Track
    followed: CheckRequest | None = None
    """With `refreshSeconds`, once the spec's source is served: the check of the served revision."""

    @cached_property
    def name(self) -> str:
        """The `model` that requests name."""
        return self.access.served_name(self.adapter)

    @property
    def title(self) -> str:
        """The resource's name, as the deployment's owner finds it."""
        namespace, name = self.access.foreign_namespace, self.adapter.metadata.name
        return f"{namespace}/{name}" if namespace else name

    @cached_property
    def served(self) -> list[CheckedRevision]:
        """What the catalog should hold: nothing, the stable revision, or that and the canary."""
        tracks = (self.stable, self.canary) if self.stable.servable else ()
        return [track.checked for track in tracks if track.checked and track.servable]

    @cached_property
    def secrets(self) -> dict[str, Credentials]:
        return self.access.catalog_secrets(self.served)

    @cached_property
    def catalog_bytes(self) -> int:
        """Roughly the size of its entry, without its Secrets."""
        texts = [text for one in self.served for text in (one.source, one.revision, one.locator)]
        return sum(map(len, [self.name, *texts, *self.adapter.spec.shared_with]))

    @cached_property
    def checks(self) -> tuple[CheckRequest, ...]:
        return self.stable.checks + self.canary.checks

    @cached_property
    def problem(self) -> Cause | None:
        """The problem to report: a fault on either track takes precedence over a normal wait."""
        canary = self.canary.problem
        canary = canary and replace(canary, message=f"Canary: {canary.message}")
        problems = [problem for problem in (self.stable.problem, canary) if problem]
        return max(problems, key=lambda problem: problem.fault, default=None)


def creation_order(adapter: LoRAAdapter) -> tuple[str, int]:
    """A sort key. Timestamps have one-second resolution, so ties go to an adapter that is serving."""
    return adapter.metadata.creation_timestamp, -is_condition_true(adapter.status.conditions, "Serving")


@dataclass(frozen=True)
class CheckResults:
    """The results of one adapter's checks so far."""

    stable: CheckedRevision | None
    canary: CheckedRevision | None
    fresh: Sequence[CheckedRevision] = ()
    """Checks that have passed since `stable` and `canary` were selected."""
    refusals: Mapping[CheckRequest, Cause] = field(default_factory=dict)


def select_revisions(
    adapter: LoRAAdapter, known: CheckResults, access: Access, base: Base | None, base_changing: bool = False
) -> Revisions:
    """Picks the revision of each track, keeping the last good one until the spec's source passes its check.

    `base` is what checks must be made on. It is None until a pod reports its revision.
    """

    def track(wanted: CheckRequest, last: CheckedRevision | None, other: CheckedRevision | None) -> Track:
        # The other track is a candidate too, so that promoting a canary keeps the revision that was tested.
        candidates = [one for one in (*known.fresh, last, other) if one]
        match = next(filter(wanted.accepts, candidates), None)
        checked = match or next((one for one in candidates if last and _is_same(one, last)), None)
        servable = checked is not None and access.source_problem(checked.source) is None
        problem = access.source_problem(wanted.source) or access.secret_problem(adapter.secret_name)
        unmet = None if match or problem else wanted
        checks = [unmet] if unmet else []
        unproven = checked is not None and access.tenant is not None and not checked.checked_on
        if checked and servable and (unproven or (base and base.id != checked.checked_on)):
            checks.append(recheck(checked, access, base))
            refusal = known.refusals.get(checks[-1])
            servable = not unproven and not (refusal and refusal.reason == "InvalidAdapter")
        if checks and not problem:
            problem = known.refusals.get(checks[0], CHECKING)
        if checked and problem and wanted.expected not in (None, checked.revision):
            servable = servable and _may_bridge(adapter, problem, base_changing)
        return Track(checked, servable, problem, tuple(checks), unmet)

    spec, reading = adapter.spec, (adapter.secret_name, adapter.metadata.refresh, access, base)
    # Only its locator can ask a source that has moved on for an earlier revision.
    history = (one for one in adapter.status.history or () if one.source == spec.source)
    pinned = next(((one.revision, one.locator) for one in history if one.revision == spec.revision), None)
    stable = track(
        check_of(spec.source, *reading, pinned=pinned, expected=spec.revision), known.stable, known.canary
    )
    canary = (
        track(check_of(spec.canary.source, *reading), known.canary, known.stable)
        if spec.canary
        else Track(None)
    )
    settled = stable.checked if spec.refresh_seconds and not stable.problem else None
    return Revisions(adapter, access, stable, canary, recheck(settled, access, base) if settled else None)


def _may_bridge(adapter: LoRAAdapter, problem: Cause, base_changing: bool) -> bool:
    """Whether other bytes than `spec.revision` may serve on: only until it is known that those will not come.

    So moving a pin fails no request, and a wrong one serves nothing.
    """
    waits_for_base = base_changing and problem.reason == "InvalidAdapter"
    undecided = not problem.fault or problem.reason in _PASSING_FAULTS or waits_for_base
    return undecided and is_condition_true(adapter.status.conditions, "Serving")


def exclude_from_catalog(
    adapter: LoRAAdapter,
    access: Access,
    stable: CheckedRevision | None,
    canary: CheckedRevision | None,
    why: Cause,
) -> Revisions:
    """Serves nothing for this adapter, but keeps its pinned revisions for when `why` is resolved."""
    return Revisions(adapter, access, Track(stable, problem=why), Track(canary))


def _is_same(one: CheckedRevision, other: CheckedRevision) -> bool:
    return source_identity(one) == source_identity(other) and one.revision == other.revision
