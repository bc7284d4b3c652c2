"""Selects the revisions that an adapter serves now, and the checks that must pass before they change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorakeet.common.catalog import Admitted, Candidate, Credentials, Pin
from lorakeet.common.tenants import Confinement
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.conditions import SEE_PROGRESSING, Cause, is_condition_true
from lorakeet_operator.resources.adapter import CheckedRevision, LoRAAdapter

MAX_WARNINGS = 8
MAX_WARNING_LENGTH = 512

CHECKING = Cause(
    "Checking", f"Waiting for a pod to fetch it and check it against the base model. {SEE_PROGRESSING}", False
)


@dataclass(frozen=True)
class CheckRequest:
    """Asks a pod to fetch a source and validate it against the base model (`POST /admin/admit`).

    It is also the key under which the result is kept, so changing any field causes a new check.
    """

    source: str
    secret_name: str | None
    refresh: str
    base: str
    credentials: tuple[tuple[str, str], ...] = field(repr=False)
    pinned: tuple[str, str] | None = None
    """(revision, locator), set to re-check an already pinned revision after the base model has changed."""
    tenant: str = ""
    tenant_sources: tuple[str, ...] = ()

    @property
    def confinement(self) -> Confinement | None:
        return Confinement(tenant=self.tenant, sources=list(self.tenant_sources)) if self.tenant else None

    @property
    def candidate(self) -> Candidate:
        return Candidate(
            source=self.source,
            credentials=dict(self.credentials),
            pin=Pin(revision=self.pinned[0], locator=self.pinned[1]) if self.pinned else None,
            confinement=self.confinement,
        )

    def passed(self, admitted: Admitted) -> CheckedRevision:
        return CheckedRevision(
            source=self.source,
            secret_name=self.secret_name,
            refresh=self.refresh,
            revision=admitted.pin.revision,
            locator=admitted.pin.locator,
            rank=admitted.rank,
            size_bytes=admitted.size_bytes,
            load_seconds=round(admitted.load_seconds, 3),
            checked_on=self.base,
            warnings=[text[:MAX_WARNING_LENGTH] for text in admitted.warnings[:MAX_WARNINGS]] or None,
        )


@dataclass(frozen=True)
class Track:
    """The stable or the canary side of an adapter."""

    checked: CheckedRevision | None
    """The last good revision, which may be of an earlier spec."""
    servable: bool = False
    problem: Cause | None = None
    """Why `checked` is not what the spec asks for, on the present base."""
    checks: tuple[CheckRequest, ...] = ()


@dataclass(frozen=True)
class Revisions:
    adapter: LoRAAdapter
    access: Access
    stable: Track
    canary: Track

    @cached_property
    def name(self) -> str:
        """The `model` that requests name."""
        return self.access.served_name(self.adapter)

    @cached_property
    def served(self) -> list[CheckedRevision]:
        """What the catalog should hold: nothing, the stable revision, or that and the canary."""
        tracks = (self.stable, self.canary) if self.stable.servable else ()
        return [track.checked for track in tracks if track.checked and track.servable]

    @cached_property
    def secrets(self) -> dict[str, Credentials]:
        """What the served revisions add to `Catalog.secrets`."""
        keys = {one.secret_name: self.access.secret_key(one.secret_name) for one in self.served}
        return {key: self.access.credentials(name) for name, key in keys.items() if key}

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
    adapter: LoRAAdapter, known: CheckResults, access: Access, base: str | None
) -> Revisions:
    """Picks the revision of each track, keeping the last good one until the spec's source passes its check.

    `base` identifies the base model revision that checks must be made on. It is None until a pod reports one.
    """

    def check_request(
        source: str, secret: str | None, refresh: str, pinned: tuple[str, str] | None = None
    ) -> CheckRequest:
        return CheckRequest(
            source=source,
            secret_name=secret,
            refresh=refresh,
            base=base or "",
            credentials=tuple(access.credentials(secret).items()),
            pinned=pinned,
            tenant=access.tenant_name,
            tenant_sources=tuple(access.tenant.sources) if access.tenant else (),
        )

    def track(source: str, last: CheckedRevision | None, other: CheckedRevision | None) -> Track:
        wanted = (source, adapter.secret_name, adapter.metadata.refresh)
        # The other track is a candidate too, so that promoting a canary keeps the revision that was tested.
        candidates = [one for one in (*known.fresh, last, other) if one]
        match = next((one for one in candidates if _source_identity(one) == wanted), None)
        checked = match or next(
            (one for one in candidates if last and _source_identity(one) == _source_identity(last)), None
        )
        servable = checked is not None and access.source_problem(checked.source) is None
        problem = access.source_problem(source) or access.secret_problem(adapter.secret_name)
        checks = [] if match or problem else [check_request(*wanted)]
        unproven = checked is not None and access.tenant is not None and not checked.checked_on
        if checked and servable and (unproven or base not in (None, checked.checked_on)):
            checks.append(check_request(*_source_identity(checked), (checked.revision, checked.locator)))
            refusal = known.refusals.get(checks[-1])
            servable = not unproven and not (refusal and refusal.reason == "InvalidAdapter")
        if checks and not problem:
            problem = known.refusals.get(checks[0], CHECKING)
        return Track(checked, servable, problem, tuple(checks))

    canary = adapter.spec.canary
    return Revisions(
        adapter,
        access,
        track(adapter.spec.source, known.stable, known.canary),
        track(canary.source, known.canary, known.stable) if canary else Track(None),
    )


def exclude_from_catalog(
    adapter: LoRAAdapter,
    access: Access,
    stable: CheckedRevision | None,
    canary: CheckedRevision | None,
    why: Cause,
) -> Revisions:
    """Serves nothing for this adapter, but keeps its pinned revisions for when `why` is resolved."""
    return Revisions(adapter, access, Track(stable, problem=why), Track(canary))


def _source_identity(checked: CheckedRevision) -> tuple[str, str | None, str]:
    return checked.source, checked.secret_name, checked.refresh
