"""LoRAAdapter: one served name on an InferenceDeployment. Docstrings become the CRD's descriptions."""

from pydantic import ConfigDict, Field

from lorakeet_operator.resources.fields import (
    Conditions,
    Count,
    Label,
    LabelOrAll,
    Metadata,
    Model,
    Name,
    Reference,
    Revision,
    ServedName,
    Source,
    rules,
)
from lorakeet_operator.resources.tenant import MAX_TENANTS


class DeploymentReference(Model):
    name: Name
    """The InferenceDeployment's name."""
    namespace: Label | None = None
    """Its namespace, if not the adapter's. One of its `tenants` must list the adapter's namespace."""


class Canary(Model):
    source: Source
    """The second revision's source. It is read with the same `secretRef`."""
    percent: int = Field(ge=0, le=100)
    """The share of the name's requests that it answers."""


class AdapterSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!(has(self.revision) && has(self.refreshSeconds))",
                "write revision or refreshSeconds, not both: one holds the bytes, and the other follows them",
            )
        )
    )

    deployment_ref: DeploymentReference
    """The InferenceDeployment that serves it."""
    source: Source
    """Where PEFT's files are, written as a model's source is. It is pinned to what is found there first."""
    revision: Revision | None = None
    """Serves exactly these bytes of `source`, or nothing. `lorakeet adapter check` prints the value."""
    refresh_seconds: int | None = Field(default=None, ge=1, le=604800)
    """Lists `source` this often, and serves what it holds once an upload has ended."""
    secret_ref: Reference | None = None
    """A Secret with the source's credentials. It must have the label `lorakeet.dev/secret=credentials`."""
    served_name: ServedName | None = None
    """The `model` that requests name, after `TENANT/` if the deployment is in another namespace.
    Default: `metadata.name`."""
    shared_with: list[LabelOrAll] = Field(default=[], max_length=MAX_TENANTS)
    """Other tenants that may call it, or `*` for all."""
    warm_replicas: Count = 1
    """The pods that keep it in memory, room permitting. The others fetch it when asked for it."""
    canary: Canary | None = None
    """Sends a share of the requests to a second revision."""


class CheckedRevision(Model):
    """Pinned bytes that a pod has checked against the base model."""

    source: str
    """Where they came from."""
    secret_name: str | None = None
    """The Secret that they were read with."""
    refresh: str = ""
    """A digest of the `lorakeet.dev/refresh` annotation at the time."""
    revision: str
    """The digest of the files."""
    locator: str = ""
    """How to ask the source for the same bytes again."""
    rank: int
    """The largest rank of any module."""
    size_bytes: int
    """The memory that it takes."""
    load_seconds: float
    """How long the pod took to fetch and load it."""
    checked_on: str
    """A digest of the deployment and the base model's revision that it was checked on. Empty while a
    tenant has yet to show that it can read these bytes."""
    base_revision: str | None = None
    """The base model's revision that it was checked on."""
    warnings: list[str] | None = None
    """What the check found suspicious, such as another base model in the adapter's config. It is served."""


class PastRevision(Model):
    source: str
    """Where it came from."""
    revision: str
    """The digest of the files."""
    locator: str = ""
    """How to ask the source for the same bytes again."""
    replaced_at: str
    """When another revision took its place."""


class AdapterStatus(Model):
    observed_generation: int | None = None
    """The generation of the spec that this status speaks of."""
    served_name: str | None = None
    """The `model` that requests name."""
    tenant: str | None = None
    """The tenant that it belongs to."""
    revision: str | None = None
    """The revision of `stable`."""
    rank: int | None = None
    """The rank of `stable`."""
    stable: CheckedRevision | None = None
    """The last good revision of `spec.source`."""
    canary: CheckedRevision | None = None
    """The last good revision of `spec.canary.source`."""
    canary_percent: int | None = None
    """The share of requests that a canary is serving."""
    history: list[PastRevision] | None = None
    """The last five revisions before `stable`, newest first. To roll back, copy one's `source` and `revision`
    to the spec."""
    warm_replicas: int | None = None
    """How many of the pods chosen to keep it in memory have it there."""
    pods: list[str] = Field(default=[])
    """Up to eight pods that hold it in memory, the chosen ones first."""
    conditions: Conditions = Field(default=[])
    """`Ready` and `Serving`. At times also `Following`, `FitsNewBase`, `Reconciling` and `Stalled`."""


class LoRAAdapter(Model):
    """A LoRA adapter that an InferenceDeployment serves under a name, with no restart."""

    metadata: Metadata
    spec: AdapterSpec
    status: AdapterStatus = AdapterStatus()

    @property
    def secret_name(self) -> str | None:
        return self.spec.secret_ref.name if self.spec.secret_ref else None
