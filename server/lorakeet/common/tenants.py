"""Tenants as servers and gateways know them: by the digests of their keys, never the keys themselves."""

import hashlib

from pydantic import BaseModel


def key_digest(key: bytes) -> str:
    """Comparing digests, not keys, also keeps the time of a comparison from leaking a key."""
    return hashlib.sha256(key.strip()).hexdigest()


def stored_key_digest(stored: bytes) -> str | None:
    """The digest of a key as a file or a Secret holds it, or None if that is not one key in UTF-8."""
    try:
        key = stored.decode("utf-8-sig").strip()
    except UnicodeError:
        return None
    return key_digest(key.encode()) if key and key.isprintable() else None


def presented_digests(authorization: bytes, x_api_key: bytes) -> list[str]:
    """The keys in a request's two headers. Anthropic's clients may fill both, one with a placeholder."""
    scheme, _, bearer = authorization.partition(b" ")
    keys = [bearer if scheme.lower() == b"bearer" else b"", x_api_key]
    return [key_digest(key) for key in keys if key.strip()]


class Limits(BaseModel):
    """For the deployment as a whole. None is no limit, and 0 refuses every request."""

    concurrent_requests: int | None = None
    tokens_per_minute: int | None = None


class Tenant(BaseModel):
    name: str
    key_digests: list[str] = []
    adapters: list[str] = []
    """Names that it may call, besides the catalog's entries that it owns or shares. "*" is all."""
    sources: list[str] = []
    """Prefixes under which its adapters may be read with the pods' own rights."""
    weight: float = 1.0
    limits: Limits = Limits()


class Tenancy(BaseModel):
    """Where there is one, every request needs a key, even if it lists no tenant."""

    tenants: list[Tenant] = []
    full_access: list[str] | None = None
    """Digests of the keys that reach everything. If set, they replace those of `--api-keys-dir`, whose mount
    may be a minute behind."""
    discovery_url: str = ""
    """A Service that selects the server pods. By it they find each other while the operator is down."""

    def key_owners(self) -> dict[str, str]:
        """The tenant's name by key digest, and "" for full access. A key that is both is the tenant's."""
        owners = dict.fromkeys(self.full_access or (), "")
        return owners | {digest: tenant.name for tenant in self.tenants for digest in tenant.key_digests}


class Confinement(BaseModel):
    """What a tenant's adapter may read: what its own Secret opens, and `sources` with the pods' rights."""

    tenant: str
    sources: list[str] = []
