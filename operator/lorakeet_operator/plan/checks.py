"""The questions that pods are asked about an adapter's files, and what their answers mean."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import BaseModel

from lorakeet.common.catalog import Admitted, Candidate, Pin
from lorakeet.common.preflight import Fit, FitRequest
from lorakeet.common.tenants import Confinement
from lorakeet_operator.plan.access import Access, claim_of, redact
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import CheckedRevision

MAX_WARNINGS = 8
MAX_WARNING_LENGTH = 512
BASE_UNUSABLE = "NewBaseUnusable"
SHAPES_ONLY = "shapes-only"
"""The `checked_on` of a revision that has only been held against a new base's config."""

_REFRESH = f"To take what the source holds now, give the annotation {names.REFRESH_ANNOTATION} a new value."


class Base(NamedTuple):
    """The base model that adapters are admitted on."""

    id: str
    """A digest of the deployment and of `revision`."""
    revision: str


@dataclass(frozen=True)
class NewBase:
    """The base model that a deployment is changing to."""

    key: str
    source: str
    credentials: tuple[tuple[str, str], ...] = field(repr=False)


@dataclass(frozen=True)
class CheckRequest:
    """Asks a pod to fetch a source and validate it against its own base model, or against `new_base`.

    It is also the key under which the result is kept, so changing any field causes a new check.
    """

    source: str
    secret_name: str | None
    refresh: str
    base: Base | None
    credentials: tuple[tuple[str, str], ...] = field(repr=False)
    tenant: str = ""
    tenant_sources: tuple[str, ...] = ()
    pinned: tuple[str, str] | None = None
    """(revision, locator), to check bytes that this adapter has served before."""
    expected: str | None = None
    """`spec.revision`. It is not sent: a pod that has those bytes would not read the source."""
    fingerprint: str = ""
    """How the source listed when it was last probed."""
    new_base: NewBase | None = None

    @property
    def confinement(self) -> Confinement | None:
        return Confinement(tenant=self.tenant, sources=list(self.tenant_sources)) if self.tenant else None

    @property
    def claims(self) -> list[str]:
        """What the pod must mount."""
        sources = (self.source, self.new_base.source) if self.new_base else (self.source,)
        return [claim for source in sources if (claim := claim_of(source))]

    @property
    def candidate(self) -> Candidate:
        return Candidate(
            source=self.source,
            credentials=dict(self.credentials),
            pin=Pin(revision=self.pinned[0], locator=self.pinned[1]) if self.pinned else None,
            confinement=self.confinement,
            fingerprint=self.fingerprint,
        )

    def request(self) -> tuple[str, BaseModel]:
        """The route and the body."""
        candidate, base = self.candidate, self.new_base
        if base is None:
            return candidate.route, candidate
        return "/admin/fit", FitRequest(
            adapter=candidate,
            base_key=base.key,
            base_source=base.source,
            base_credentials=dict(base.credentials),
        )

    def accepts(self, checked: CheckedRevision) -> bool:
        """Whether that revision is what this check asks for."""
        same_source = source_identity(checked) == (self.source, self.secret_name, self.refresh)
        return same_source and self.expected in (None, checked.revision)

    def outcome(self, answer: Fit) -> CheckedRevision | Cause:
        if answer.admitted:
            if self.expected in (None, found := answer.admitted.pin.revision):
                return self.passed(answer.admitted)
            return self._mismatch(f"The source holds {found}.")
        if answer.refusal:
            reason, message = answer.refusal.reason, redact(answer.refusal.message, dict(self.credentials))
            if self.expected and reason == "RevisionLost":
                return self._mismatch(message)
            return refusal_cause(reason, message)
        credentials = dict(self.new_base.credentials) if self.new_base else {}
        return Cause(BASE_UNUSABLE, redact(answer.base_error or "", credentials))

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
            checked_on=self.base.id if self.base else SHAPES_ONLY,
            base_revision=self.base.revision if self.base else None,
            warnings=[text[:MAX_WARNING_LENGTH] for text in admitted.warnings[:MAX_WARNINGS]] or None,
        )

    def _mismatch(self, why: str) -> Cause:
        return Cause(
            "RevisionMismatch",
            f"spec.revision is {self.expected}, which its source does not give. {why} "
            "Correct spec.revision or spec.source; status.history says where earlier revisions came from.",
        )


def check_of(
    source: str,
    secret_name: str | None,
    refresh: str,
    access: Access,
    base: Base | None,
    *,
    pinned: tuple[str, str] | None = None,
    expected: str | None = None,
) -> CheckRequest:
    return CheckRequest(
        source=source,
        secret_name=secret_name,
        refresh=refresh,
        base=base,
        credentials=tuple(access.credentials(secret_name).items()),
        tenant=access.tenant_name,
        tenant_sources=tuple(access.tenant.sources) if access.tenant else (),
        pinned=pinned,
        expected=expected,
    )


def recheck(checked: CheckedRevision, access: Access, base: Base | None) -> CheckRequest:
    return check_of(*source_identity(checked), access, base, pinned=(checked.revision, checked.locator))


def source_identity(checked: CheckedRevision) -> tuple[str, str | None, str]:
    return checked.source, checked.secret_name, checked.refresh


def refusal_cause(reason: str, message: str) -> Cause:
    """Turns a pod's refusal into a condition's cause, adding the remedy that applies to a resource."""
    return Cause(reason, f"{message} {_REFRESH}" if reason == "RevisionLost" else message)
