"""What a namespace's adapters may read: mounted claims, labelled Secrets, and their tenant's sources."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from lorakeet.common import sources
from lorakeet.common.catalog import Credentials
from lorakeet.common.tenants import Confinement
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.render.secrets import secret_data
from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import CheckedRevision, LoRAAdapter
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.resources.tenant import TenantSpec

MAX_CREDENTIAL_BYTES = 16 * 1024

_SHAREABLE = {"ReadWriteMany", "ReadOnlyMany"}


@lru_cache(maxsize=1 << 15)
def claim_of(source: str) -> str | None:
    """The PersistentVolumeClaim that a `pvc://` source names, or None. Raises InvalidSourceError."""
    parsed = sources.parse(source)
    return parsed.claim if isinstance(parsed, sources.Claim) else None


def read_credentials(name: str, secret: Json | None) -> Credentials | Cause:
    label = f"{names.SECRET_LABEL}=credentials"
    if secret is None or secret["metadata"]["labels"][names.SECRET_LABEL] != "credentials":
        return Cause(
            "SecretNotFound",
            f"This namespace has no Secret {name} with the label {label}. "
            f"Create it, or run `kubectl label secret {name} {label}`.",
        )
    data = credentials_in(secret_data(secret))
    if not data:
        keys = ", ".join(sources.CREDENTIAL_KEYS)
        return Cause("InvalidSecret", f"Secret {name} has none of the keys that open a source: {keys}.")
    if sum(len(value.encode()) for value in data.values()) > MAX_CREDENTIAL_BYTES:
        return Cause(
            "InvalidSecret", f"Secret {name} holds over {MAX_CREDENTIAL_BYTES} bytes of credentials."
        )
    return data


def credentials_in(data: Mapping[str, bytes]) -> Credentials:
    keys = sorted(data.keys() & sources.CREDENTIAL_KEYS)
    return {key: data[key].decode("utf-8-sig", errors="replace").strip() for key in keys}


def redact(message: str, credentials: Credentials) -> str:
    """Masks credentials in an error message that is about to be written to a status."""
    for key, value in credentials.items():
        if value and ("KEY" in key or "TOKEN" in key or key == sources.DOCKER_CONFIG_KEY):
            message = message.replace(value, f"<{key}>")
    return message


def claim_sharing_fault(name: str, claim: Json | None, replicas: int) -> Cause | None:
    """Reports a claim whose access modes do not let several replicas mount it."""
    modes = claim["spec"].get("accessModes", []) if claim else _SHAREABLE
    if replicas <= 1 or _SHAREABLE.intersection(modes):
        return None
    return Cause(
        "ClaimNotShareable",
        f"Claim {name} is {', '.join(modes)}, so {replicas} replicas cannot share it across nodes. "
        "Use a ReadWriteMany or ReadOnlyMany claim or a bucket, or run one replica.",
    )


@dataclass(frozen=True)
class Access:
    """The claims and credentials that one namespace's adapters can use on one deployment."""

    deployment: str
    claims: Collection[str]
    secrets: Mapping[str, Credentials | Cause]
    tenant: TenantSpec | None = None
    foreign_namespace: str | None = None
    """The namespace, if it is not the deployment's own."""

    @property
    def tenant_name(self) -> str:
        return self.tenant.name if self.tenant else ""

    @cached_property
    def confinement(self) -> Confinement | None:
        return Confinement(tenant=self.tenant.name, sources=self.tenant.sources) if self.tenant else None

    def served_name(self, adapter: LoRAAdapter) -> str:
        name = adapter.spec.served_name or adapter.metadata.name
        return f"{self.tenant_name}/{name}" if self.foreign_namespace else name

    def secret_key(self, secret: str | None) -> str | None:
        """The key of a usable Secret in `Catalog.secrets`. Two namespaces may have Secrets of one name."""
        if not self.credentials(secret):
            return None
        return f"{self.foreign_namespace}/{secret}" if self.foreign_namespace else secret

    def catalog_secrets(self, versions: Iterable[CheckedRevision]) -> dict[str, Credentials]:
        """What these revisions add to `Catalog.secrets`."""
        keys = {one.secret_name: self.secret_key(one.secret_name) for one in versions}
        return {key: self.credentials(name) for name, key in keys.items() if key}

    def is_granted(self, source: str) -> bool:
        """Whether the source may be read with the pods' own identity and claims."""
        return self.tenant is None or sources.covers(self.tenant.sources, source)

    def credentials(self, secret: str | None) -> Credentials:
        found = self.secrets.get(secret or "")
        return found if isinstance(found, dict) else {}

    def source_problem(self, source: str) -> Cause | None:
        try:
            claim = claim_of(source)
        except sources.InvalidSourceError as error:
            return Cause("InvalidSource", str(error))
        # Before the next test, whose answer would tell a tenant which claims the pods mount.
        if claim and self.tenant and not self.is_granted(source):
            return Cause(
                "SourceNotAllowed",
                f"Tenant {self.tenant.name} may read claims only under its sources "
                f"({', '.join(self.tenant.sources) or 'it has none'}). Move the files there, use a bucket "
                "with a Secret of your own, or ask the deployment's owner to add this path.",
            )
        if claim is None or claim in self.claims:
            return None
        return Cause(
            "ClaimNotMounted",
            f"The pods do not mount claim {claim}. Add it to spec.adapters.claims of InferenceDeployment "
            f"{self.deployment}, which rolls them once.",
        )

    def secret_problem(self, secret: str | None) -> Cause | None:
        found = self.secrets.get(secret or "")
        return found if isinstance(found, Cause) else None
