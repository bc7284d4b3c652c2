"""The two Secrets that the operator keeps for each deployment, and how to read them back."""

import base64
import contextlib
import gzip
import zlib
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from lorakeet.common.catalog import Catalog, Pin
from lorakeet_operator import kinds
from lorakeet_operator.render import metadata
from lorakeet_operator.render.pod import TOKEN_KEY
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.resources.tenant import TenantSpec

CATALOG_KEY = "catalog"
_TENANTS_KEY = "tenants"
_TENANTS = TypeAdapter(list[TenantSpec])


@dataclass(frozen=True)
class StoredCatalog:
    """What pods need in order to start with the operator down."""

    catalog: Catalog = field(default_factory=lambda: Catalog(number=0))
    pins: dict[str, Pin] = field(default_factory=dict)
    """By base key. During a roll there is one for the old model and one for the new."""
    tenants: list[TenantSpec] | None = None
    """The last good `spec.tenants`, which stays in force while the spec's is invalid."""


def encode_tenants(tenants: list[TenantSpec] | None) -> bytes:
    if tenants is None:
        return b""
    return gzip.compress(_TENANTS.dump_json(tenants, by_alias=True, exclude_defaults=True), mtime=0)


def catalog_secret(deployment: InferenceDeployment, stored: StoredCatalog) -> Json:
    pins = {key: pin.model_dump_json().encode() for key, pin in stored.pins.items()}
    data = pins | {CATALOG_KEY: stored.catalog.encode()}
    if tenants := encode_tenants(stored.tenants):
        data[_TENANTS_KEY] = tenants
    return _secret(deployment, names.catalog_secret(deployment.metadata.name), data)


def read_catalog_secret(secret: Json | None) -> StoredCatalog:
    """A Secret that is missing or was mangled by hand reads as empty, and is then written anew."""
    data = secret_data(secret)
    with contextlib.suppress(KeyError, ValueError, OSError, EOFError, zlib.error):
        catalog = Catalog.decode(data.pop(CATALOG_KEY))
        tenants = data.pop(_TENANTS_KEY, None)
        return StoredCatalog(
            catalog,
            {key: Pin.model_validate_json(pin) for key, pin in data.items()},
            _TENANTS.validate_json(gzip.decompress(tenants)) if tenants else None,
        )
    return StoredCatalog()


def token_secret(deployment: InferenceDeployment, token: str) -> Json:
    return _secret(deployment, names.token_secret(deployment.metadata.name), {TOKEN_KEY: token.encode()})


def read_token(secret: Json | None) -> str:
    return secret_data(secret).get(TOKEN_KEY, b"").decode(errors="replace").strip()


def secret_data(secret: Json | None) -> dict[str, bytes]:
    return {key: base64.b64decode(value or "") for key, value in (secret or {}).get("data", {}).items()}


def _secret(deployment: InferenceDeployment, name: str, data: dict[str, bytes]) -> Json:
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    return metadata.owned(deployment, kinds.SECRET, name, {names.SECRET_LABEL: "internal"}) | {
        "data": encoded
    }
