"""Opens an obstore client for each cloud, as a Secret's keys, as the pod's own identity, or as nobody."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import CA_KEY, Bucket
from lorakeet.storage.credentials import is_true
from lorakeet.storage.errors import SourceDeniedError
from lorakeet.storage.trust import cas_from_environment, private_cas

if TYPE_CHECKING:
    from obstore.store import ClientConfig

SILENCE_SECONDS = 10.0
"""How long a connection may send nothing. It is well below a listing's timeout, so that a metadata service
that never answers is told apart from a bucket that is down."""

Store = S3Store | GCSStore | AzureStore
Settings = dict[str, Any]


@dataclass(frozen=True)
class Cloud:
    store: Callable[..., Store]
    prefix: str
    """Of its keys in a Secret."""
    endpoint_key: str
    settings: dict[str, str]
    """obstore's name for each key that says where the bucket is."""
    signer: Callable[[Credentials], Settings]
    """The settings that sign with a Secret's keys, and with nothing from the environment. Empty if it has
    none."""
    keys: str
    """What to check when access is denied."""


def _s3_signer(credentials: Credentials) -> Settings:
    key, secret, token = map(
        credentials.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    )
    if key and secret:
        return _provider(access_key_id=key, secret_access_key=secret, token=token)
    if key or secret:
        raise SourceDeniedError("give both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return {}


def _gcs_signer(credentials: Credentials) -> Settings:
    key = credentials.get("GOOGLE_SERVICE_ACCOUNT_KEY")
    if key and "GOOGLE_BEARER_TOKEN" in os.environ:
        # obstore would send the pod's token in the key's place, to any endpoint, and has no way to unset it.
        raise SourceDeniedError(
            "GOOGLE_SERVICE_ACCOUNT_KEY cannot be used while the server has GOOGLE_BEARER_TOKEN in its "
            "environment. Remove that variable"
        )
    return {"service_account_key": key} if key else {}


def _azure_signer(credentials: Credentials) -> Settings:
    key, token = map(credentials.get, ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"))
    if key and token:
        raise SourceDeniedError("give AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, not both")
    if token:
        return _provider(sas_token=token)
    return _provider(access_key=key) if key else {}


def _provider(**credential: str | None) -> Settings:
    """Plain settings would be mixed with the environment's, such as the pod's session token."""
    return {"credential_provider": lambda: {**credential, "expires_at": None}}


CLOUDS = {
    "s3": Cloud(
        store=S3Store,
        prefix="AWS_",
        endpoint_key="AWS_ENDPOINT_URL",
        settings={"AWS_ENDPOINT_URL": "endpoint", "AWS_REGION": "region"},
        signer=_s3_signer,
        keys="AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION",
    ),
    "gs": Cloud(
        store=GCSStore,
        prefix="GOOGLE_",
        endpoint_key="GOOGLE_BASE_URL",
        settings={"GOOGLE_BASE_URL": "base_url"},
        signer=_gcs_signer,
        keys="GOOGLE_SERVICE_ACCOUNT_KEY",
    ),
    "az": Cloud(
        store=AzureStore,
        prefix="AZURE_",
        endpoint_key="AZURE_STORAGE_ENDPOINT",
        settings={"AZURE_STORAGE_ENDPOINT": "endpoint", "AZURE_STORAGE_ACCOUNT_NAME": "account_name"},
        signer=_azure_signer,
        keys="AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
    ),
}


def open_store(source: Bucket, credentials: Credentials, *, own_rights: bool) -> Store:
    """Takes normalized credentials. Settings that they lack come from the environment."""
    cas = private_cas(credentials)
    if source.scheme == "s3":
        cas += credentials.get("AWS_CA_BUNDLE") or cas_from_environment("AWS_CA_BUNDLE")
    return _open(source.scheme, source.bucket, tuple(credentials.items()), cas, own_rights)


@functools.lru_cache(maxsize=256)
def _open(scheme: str, bucket: str, items: tuple[tuple[str, str], ...], cas: str, own_rights: bool) -> Store:
    """Cached, to reuse connections and cloud tokens."""
    cloud, credentials = CLOUDS[scheme], dict(items)
    settings: Settings = {
        name: credentials[key] for key, name in cloud.settings.items() if key in credentials
    }
    signer, unsigned = cloud.signer(credentials), is_true(credentials, f"{cloud.prefix}SKIP_SIGNATURE")
    # The pod's own identity is never shown to an endpoint that a Secret chose or vouched for.
    redirected = not credentials.keys().isdisjoint((cloud.endpoint_key, CA_KEY, "AWS_CA_BUNDLE"))
    if signer or unsigned or redirected or not own_rights:
        settings["skip_signature"] = unsigned or not signer
    silence = timedelta(seconds=SILENCE_SECONDS)
    # Transfer has its own timeouts for a whole file.
    options: ClientConfig = {"allow_http": True, "timeout": timedelta(days=1), "read_timeout": silence}
    if cas:
        options["root_certificate"] = cas
    retries = {"max_retries": 1, "retry_timeout": silence / 2}
    try:
        return cloud.store(bucket, client_options=options, retry_config=retries, **settings, **signer)
    except (exceptions.BaseError, ValueError):
        raise SourceDeniedError(f"the credentials are incomplete or unreadable. Check {cloud.keys}") from None
