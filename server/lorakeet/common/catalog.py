"""What the operator tells a server pod, and what the pod answers.

Every admin route needs `Authorization: Bearer <admin token>`.

    PUT  /admin/catalog   Catalog -> Report        idempotent; a lower number than the pod's is ignored
    GET  /admin/report    -> Report
    POST /admin/admit     Candidate -> Admission   200 either way: a refusal is an answer

The same catalog reaches pods as a mounted file (`encode`), so that one can start with the operator down.

During an upgrade the operator and the pods are of different releases. So a field is only ever added, with a
default, and readers ignore those that they do not know. A stored catalog that broke this rule would be a
second format, under another key of the Secret.
"""

import gzip
from typing import Literal, Self

from pydantic import BaseModel, Field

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


class Entry(BaseModel):
    """One served name."""

    name: str
    stable: Version
    canary: Version | None = None
    canary_percent: int = 0
    warm_on: list[str] = []
    """Names of the pods that keep it in memory."""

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
    host_budget_bytes: int
    """The host memory that adapters may fill. The operator places `Entry.warm_on` within it."""
    running: int
    waiting: int
    cpu: CpuReport
