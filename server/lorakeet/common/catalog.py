"""What the operator tells a server pod, and what the pod answers.

Every admin route needs `Authorization: Bearer <admin token>`.

    PUT  /admin/catalog   Catalog -> Report        idempotent; a lower number than the pod's is ignored
    GET  /admin/report    -> Report
    POST /admin/admit     Candidate -> Admission   200 either way: a refusal is an answer
    POST /admin/admit-confined                     the same, for a tenant's adapter

The same catalog reaches pods as a mounted file (`encode`), so that one can start with the operator down.

During an upgrade the operator and the pods are of different releases. So a field is only ever added, with a
default, and readers ignore those that they do not know. A stored catalog that broke this rule would be a
second format, under another key of the Secret.

A field that restricts must not be ignored. So tenants' adapters travel in a list of their own and are checked
at a route of their own: a pod that knows nothing of tenants neither serves nor fetches them.
"""

import gzip
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from lorakeet.common.tenants import Confinement, Tenancy

Credentials = dict[str, str]
"""The keys of a user's Secret, such as `HF_TOKEN` or `AWS_ACCESS_KEY_ID`."""


class Pin(BaseModel):
    """Identifies the exact files that a mutable source held when it was checked."""

    revision: str
    """`blake3:` and the digest of the files."""
    locator: str = ""
    """How to ask the source for the same bytes again (a hub commit, object versions). Opaque to the
    operator."""


class Version(BaseModel):
    """One set of weights that a name can serve."""

    source: str
    pin: Pin
    secret: str | None = None
    """A key of `Catalog.secrets`."""
    tenant: str = Field(default="", exclude=True)
    """Not on the wire: a pod copies it from the entry."""


class Entry(BaseModel):
    """One served name."""

    name: str
    stable: Version
    canary: Version | None = None
    canary_percent: int = 0
    warm_on: list[str] = []
    """Names of the pods that keep it in memory."""
    tenant: str = ""
    """Its owner, to whose `sources` it is confined. "" is the deployment's own."""
    shared_with: list[str] = []
    """Other tenants that may call it. "*" is all."""

    @property
    def versions(self) -> list[Version]:
        return [self.stable, self.canary] if self.canary else [self.stable]

    @property
    def revisions(self) -> list[str]:
        return [version.pin.revision for version in self.versions]


class Catalog(BaseModel):
    """Every adapter of one deployment. All of its pods get the same one."""

    number: int
    adapters: list[Entry] = []
    secrets: dict[str, Credentials] = Field(default={}, repr=False)
    peers: list[str] = []
    """URLs of the deployment's pods, which are asked for pinned bytes that the source has lost."""
    tenancy: Tenancy | None = None
    tenant_adapters: list[Entry] = []
    """Only on the wire. In memory these entries are in `adapters`, which is then sorted by name."""
    by_base: dict[str, list[Entry]] = {}
    """By a base model's revision, entries that replace those of the same name on pods with that base."""

    def entries(self, base_revision: str) -> dict[str, Entry]:
        """By name, what a pod with this base model serves."""
        replacements = {entry.name: entry for entry in self.by_base.get(base_revision, ())}
        return {entry.name: replacements.get(entry.name, entry) for entry in self.adapters}

    @model_validator(mode="after")
    def _join_adapters(self) -> Self:
        if self.tenant_adapters:
            self.adapters = sorted([*self.adapters, *self.tenant_adapters], key=lambda entry: entry.name)
            self.tenant_adapters = []
        return self

    @model_serializer(mode="wrap")
    def _split_adapters(self, serialize: SerializerFunctionWrapHandler) -> Any:
        # Without `full_access`, an older pod asks for no key at all.
        hide_all = self.tenancy is not None and self.tenancy.full_access is None
        lists = {
            "adapters": [entry for entry in self.adapters if not (entry.tenant or hide_all)],
            "tenant_adapters": [entry for entry in self.adapters if entry.tenant or hide_all],
        }
        return serialize(self.model_copy(update=lists))

    def encode(self) -> bytes:
        return gzip.compress(self.model_dump_json(exclude_defaults=True).encode(), compresslevel=6, mtime=0)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return cls.model_validate_json(gzip.decompress(data))


class Candidate(BaseModel):
    """A source for one pod to fetch and check against its base model."""

    source: str
    credentials: Credentials = Field(default={}, repr=False)
    pin: Pin | None = None
    """Set to check bytes that are already pinned, after the base model has changed."""
    confinement: Confinement | None = None
    """Set for a tenant's adapter. Its `pin` must then come from its source, not from a cache or a peer,
    unless the pod's catalog already gives that revision of that source to that tenant."""
    fingerprint: str = ""
    """From a probe of the source, which must list the same before and after the download."""

    @property
    def route(self) -> str:
        return "/admin/admit-confined" if self.confinement else "/admin/admit"


class Admitted(BaseModel):
    pin: Pin
    rank: int
    size_bytes: int
    load_seconds: float
    warnings: list[str] = []
    """What is suspicious about the adapter, though it can be served."""


class Refusal(BaseModel):
    reason: Literal["SourceNotFound", "SourceDenied", "SourceUnavailable", "RevisionLost", "InvalidAdapter"]
    message: str


class Admission(BaseModel):
    """Exactly one of the two is set."""

    admitted: Admitted | None = None
    refusal: Refusal | None = None


class CpuReport(BaseModel):
    limit_cores: float
    threads_per_rank: int
    periods: int
    throttled_periods: int


class Report(BaseModel):
    """What one pod holds now."""

    catalog_number: int | None
    model: Pin
    held: dict[str, Literal["disk", "host", "device"]] = {}
    """The fastest tier that holds each revision."""
    failed: dict[str, Refusal] = {}
    """Revisions of the catalog that this pod last tried and failed to load."""
    failed_by_tenant: dict[str, dict[str, Refusal]] = {}
    """The same for tenants' adapters. Two may have equal bytes, and a message names its source."""
    features: list[str] = []
    """What the pod's release knows beyond the first: "tenants"."""
    host_budget_bytes: int
    """The host memory that adapters may fill. The operator places `Entry.warm_on` within it."""
    running: int
    waiting: int
    cpu: CpuReport
