"""The two Secrets that the operator keeps for each deployment, and how to read them back."""

import base64
import contextlib
import gzip
import zlib
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import BaseModel

from lorakeet.common.catalog import Catalog, Entry, Pin
from lorakeet_operator import kinds
from lorakeet_operator.render import metadata
from lorakeet_operator.render.pod import TOKEN_KEY
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.resources.tenant import TenantSpec

CATALOG_KEY = "catalog"
_NOTES_KEY = "notes"


class OldBase(BaseModel):
    """The base model that serves while a change to another is under way."""

    key: str
    template: Json
    """The servers' pod template as it was."""


class Notes(BaseModel):
    """What the operator must remember of earlier specs. No pod reads it."""

    tenants: list[TenantSpec] | None = None
    """The last good `spec.tenants`, which stays in force while the spec's is invalid."""
    old_base: OldBase | None = None

    def encode(self) -> bytes:
        text = self.model_dump_json(exclude_defaults=True)
        return b"" if text == "{}" else gzip.compress(text.encode(), compresslevel=6, mtime=0)


@dataclass(frozen=True)
class StoredCatalog:
    """What pods need in order to start with the operator down, and the operator's notes."""

    catalog: Catalog = field(default_factory=lambda: Catalog(number=0))
    pins: dict[str, Pin] = field(default_factory=dict)
    """By base key. During a roll there is one for the old model and one for the new."""
    notes: Notes = field(default_factory=Notes)

    @cached_property
    def old_revision(self) -> str:
        pin = self.pins.get(self.notes.old_base.key) if self.notes.old_base else None
        return pin.revision if pin else ""

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """What is served now, by name. During a change of base, that is what the old pods serve."""
        return self.catalog.entries(self.old_revision)

    @cached_property
    def newest_entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.catalog.adapters}


def catalog_secret(deployment: InferenceDeployment, stored: StoredCatalog) -> Json:
    pins = {key: pin.model_dump_json().encode() for key, pin in stored.pins.items()}
    data = pins | {CATALOG_KEY: stored.catalog.encode()}
    if notes := stored.notes.encode():
        data[_NOTES_KEY] = notes
    return _secret(deployment, names.catalog_secret(deployment.metadata.name), data)


def read_catalog_secret(secret: Json | None) -> StoredCatalog:
    """A Secret that is missing or was mangled by hand reads as empty, and is then written anew."""
    data = secret_data(secret)
    with contextlib.suppress(KeyError, ValueError, OSError, EOFError, zlib.error):
        catalog = Catalog.decode(data.pop(CATALOG_KEY))
        notes = Notes.model_validate_json(gzip.decompress(data.pop(_NOTES_KEY, b"")) or "{}")
        return StoredCatalog(catalog, {key: Pin.model_validate_json(pin) for key, pin in data.items()}, notes)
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
