"""Which bytes an adapter serves now, and what a pod must check before that changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lorakeet.common.catalog import Admitted, Pin
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.conditions import IF_IT_LASTS, Cause, holds
from lorakeet_operator.resources.adapter import Checked, LoRAAdapter

CHECKING = Cause(
    "Checking", f"Waiting for a pod to fetch it and check it against the base model. {IF_IT_LASTS}", False
)


@dataclass(frozen=True)
class Check:
    """One question for a pod. A refusal stands for as long as the question is the same."""

    source: str
    secret_name: str | None
    refresh: str
    base: str
    credentials: tuple[tuple[str, str], ...] = field(repr=False)
    pinned: tuple[str, str] | None = None
    """A revision and its locator, where known bytes are to be checked on another base."""

    @property
    def pin(self) -> Pin | None:
        return Pin(revision=self.pinned[0], locator=self.pinned[1]) if self.pinned else None

    def passed(self, admitted: Admitted) -> Checked:
        return Checked(
            source=self.source,
            secret_name=self.secret_name,
            refresh=self.refresh,
            revision=admitted.pin.revision,
            locator=admitted.pin.locator,
            rank=admitted.rank,
            size_bytes=admitted.size_bytes,
            load_seconds=round(admitted.load_seconds, 3),
            checked_on=self.base,
        )


@dataclass(frozen=True)
class Track:
    """The stable or the canary side of an adapter."""

    checked: Checked | None
    """The last good revision, which may be of an earlier spec."""
    servable: bool = False
    problem: Cause | None = None
    """Why `checked` is not what the spec asks for, on the present base."""
    checks: tuple[Check, ...] = ()


@dataclass(frozen=True)
class Revisions:
    adapter: LoRAAdapter
    stable: Track
    canary: Track

    @cached_property
    def served(self) -> list[Checked]:
        """What the catalog should hold: nothing, the stable revision, or that and the canary."""
        tracks = (self.stable, self.canary) if self.stable.servable else ()
        return [track.checked for track in tracks if track.checked and track.servable]

    @cached_property
    def checks(self) -> tuple[Check, ...]:
        return self.stable.checks + self.canary.checks

    @cached_property
    def problem(self) -> Cause | None:
        """A fault on either side comes before a wait."""
        canary = self.canary.problem
        canary = canary and replace(canary, message=f"Canary: {canary.message}")
        problems = [problem for problem in (self.stable.problem, canary) if problem]
        return max(problems, key=lambda problem: problem.fault, default=None)


def name_conflicts(adapters: Iterable[LoRAAdapter], base_names: Sequence[str]) -> dict[str, Cause]:
    """For each adapter that loses its served name, why. `adapters` come in `creation_order` order."""
    owners = dict.fromkeys(base_names, "the base model")
    conflicts = {}
    for adapter in adapters:
        if owner := owners.get(adapter.served_name):
            message = f"The name {adapter.served_name} belongs to {owner}. Set another spec.servedName."
            conflicts[adapter.metadata.name] = Cause("NameConflict", message)
        else:
            owners[adapter.served_name] = f"the older LoRAAdapter {adapter.metadata.name}"
    return conflicts


def creation_order(adapter: LoRAAdapter) -> tuple[str, int]:
    """Creation times count whole seconds. Within one, an adapter that serves comes first."""
    return adapter.metadata.creation_timestamp, -holds(adapter.status.conditions, "Serving")


@dataclass(frozen=True)
class CheckResults:
    """What pods have said of one adapter."""

    stable: Checked | None
    canary: Checked | None
    fresh: Sequence[Checked] = ()
    """Passed since `stable` and `canary` were chosen."""
    refusals: Mapping[Check, Cause] = field(default_factory=dict)


def choose(adapter: LoRAAdapter, known: CheckResults, access: Access, base: str | None) -> Revisions:
    """`base` stands for the model that adapters must fit; None while no pod has loaded it."""

    def question(
        source: str, secret: str | None, refresh: str, pinned: tuple[str, str] | None = None
    ) -> Check:
        return Check(source, secret, refresh, base or "", tuple(access.credentials(secret).items()), pinned)

    def track(source: str, last: Checked | None, other: Checked | None) -> Track:
        wanted = (source, adapter.secret_name, adapter.metadata.refresh)
        # The other side is among the candidates, so that promoting a canary keeps the bytes that were tried.
        candidates = [one for one in (*known.fresh, last, other) if one]
        match = next((one for one in candidates if _origin(one) == wanted), None)
        checked = match or next((one for one in candidates if last and _origin(one) == _origin(last)), None)
        servable = checked is not None and access.source_problem(checked.source) is None
        problem = access.source_problem(source) or access.secret_problem(adapter.secret_name)
        checks = [] if match or problem else [question(*wanted)]
        if checked and servable and base not in (None, checked.checked_on):
            checks.append(question(*_origin(checked), (checked.revision, checked.locator)))
            refusal = known.refusals.get(checks[-1])
            servable = not (refusal and refusal.reason == "InvalidAdapter")
        if checks and not problem:
            problem = known.refusals.get(checks[0], CHECKING)
        return Track(checked, servable, problem, tuple(checks))

    canary = adapter.spec.canary
    return Revisions(
        adapter,
        track(adapter.spec.source, known.stable, known.canary),
        track(canary.source, known.canary, known.stable) if canary else Track(None),
    )


def withheld(adapter: LoRAAdapter, stable: Checked | None, canary: Checked | None, why: Cause) -> Revisions:
    """An adapter that is kept out of the catalog. It keeps its pins for when it is let in."""
    return Revisions(adapter, Track(stable, problem=why), Track(canary))


def _origin(checked: Checked) -> tuple[str, str | None, str]:
    return checked.source, checked.secret_name, checked.refresh
