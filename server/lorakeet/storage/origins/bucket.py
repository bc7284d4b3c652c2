"""A prefix in an S3 or GCS bucket."""

import functools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from obstore import exceptions
from obstore.store import GCSStore, S3Store

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import Bucket
from lorakeet.storage.credentials import normalize_credentials, pem_certificates
from lorakeet.storage.errors import (
    SourceDeniedError,
    SourceError,
    SourceNotFoundError,
    SourceUnavailableError,
    status_error,
)
from lorakeet.storage.listing import File, Listing, Locator, stamp
from lorakeet.storage.origins.origin import CHUNK_BYTES, Chunks, Origin, run_blocking
from lorakeet.storage.origins.ranges import read_in_ranges

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta
    from obstore.store import ClientConfig

_PREFIX = {"s3": "AWS_", "gs": "GOOGLE_"}
_KEYS = {"s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION", "gs": "GOOGLE_SERVICE_ACCOUNT_KEY"}

# obstore has one exception class for all of these, so they are told apart by the Rust errors that it quotes.
_CERTIFICATE_PROBLEMS = {
    "UnknownIssuer": "is signed by a CA that is not trusted",
    "BadSignature": "is not signed by the trusted CA that it names",
    "NotValidForName": "is for another host name. Use an endpoint URL with a name that it lists",
    "Expired": "has expired. Renew it",
    "NotValidYet": "is not valid yet by this machine's clock",
    "CaUsedAsEndEntity": "is itself a CA certificate (CA:TRUE), which a server may not use. "
    "Issue one with CA:FALSE",
}
_CONNECTION_FAILURES = {
    "InvalidContentType": "the endpoint's URL says https, but it does not speak TLS",
    "dns error": "the endpoint's host name does not resolve",
    "ConnectionRefused": "the endpoint refuses the connection",
    "TimedOut|kind: Timeout": "the connection timed out",
    "kind: Connect": "no connection to the endpoint could be made",
    "IncompleteBody|IncompleteMessage|UnexpectedEof|ConnectionReset": "the connection was cut off",
    "InvalidListResponse": "the endpoint's answer is not a bucket listing",
}


class BucketOrigin(Origin):
    _store: S3Store | GCSStore
    """Set by `list`."""

    def __init__(
        self, source: Bucket, label: str, credentials: Credentials, locator: Locator, *, own_rights: bool
    ) -> None:
        self.label, self.server = label, f"{source.scheme}://{source.bucket}"
        self._source, self._credentials = (
            source,
            tuple(normalize_credentials(credentials, _PREFIX[source.scheme]).items()),
        )
        self._own_rights = own_rights
        self._pinned = locator.versions
        self._read: dict[str, str | None] = {}

    async def list(self, subfolder: str = "") -> Listing:
        with self._translate_errors():
            self._store = await run_blocking(
                lambda: _open(self._source.scheme, self._source.bucket, self._credentials, self._own_rights)
            )
        if self._pinned:
            # Reading object versions needs its own permission. Without it, the current objects may still
            # match.
            with suppress(SourceNotFoundError, SourceDeniedError), self._translate_errors():
                return Listing.of([await self._pinned_file(name) for name in self._pinned])
            self._pinned = {}
        with self._translate_errors():
            found = await self._store.list_with_delimiter_async(self._key(subfolder).rstrip("/") or None)
        return Listing.of(map(_file, found["objects"]), map(posixpath.basename, found["common_prefixes"]))

    def read(self, file: File) -> Chunks:
        """Each range request names the version or the ETag, so that all ranges come from the same object."""
        same: GetOptions = {"version": self._pinned[file.name]} if self._pinned else {"if_match": file.tag}

        async def read_range(start: int, end: int) -> Chunks:
            with self._translate_errors():
                options: GetOptions = {**same, "range": (start, end)} if end - start < file.size else same
                result = await self._store.get_async(self._key(file.name), options=options)
                self._read[file.name] = result.meta["version"]
                async for chunk in result.stream(min_chunk_size=CHUNK_BYTES):
                    yield memoryview(chunk)

        return read_in_ranges(file.size, read_range) if file.size else read_range(0, 0)

    def locator(self, files: Sequence[File]) -> Locator:
        # S3 calls the version "null" where it was written with versioning off; it can be overwritten.
        versions = {f.name: v for f in files if (v := self._read.get(f.name)) and v != "null"}
        return Locator(versions=versions if len(versions) == len(files) else {}, stamp=stamp(files))

    async def _pinned_file(self, name: str) -> File:
        options: GetOptions = {"version": self._pinned[name], "head": True}
        result = await self._store.get_async(self._key(name), options=options)
        return replace(_file(result.meta), name=name)

    def _key(self, name: str) -> str:
        return posixpath.join(self._source.prefix, name)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise _to_source_error(error, self.label, self._source.scheme) from None


def _file(meta: "ObjectMeta") -> File:
    return File(posixpath.basename(meta["path"]), meta["size"], meta["e_tag"] or "*")


def _to_source_error(error: Exception, label: str, scheme: str) -> SourceError:
    """Classifies an obstore error. Its text is never passed on: S3 echoes the key and signature in it."""
    text, keys = str(error), _KEYS[scheme]
    if isinstance(error, exceptions.PreconditionError):
        return SourceUnavailableError(f"{label} changed while it was read")
    if "redirect without LOCATION" in text or re.search("AuthorizationHeaderMalformed.*region", text):
        return SourceDeniedError(f"{label} is in another region. Set AWS_REGION to the bucket's")
    if re.search("/latest/api/token|/latest/meta-data/|/computeMetadata/v1/", text):
        return SourceDeniedError(
            f"there are no credentials for {label}. Give {keys}, or a cloud identity, "
            f"or for a public bucket {_PREFIX[scheme]}SKIP_SIGNATURE=true"
        )
    # A failed listing is a GenericError, whatever its status.
    if status := re.search(r"status code: (\d{3})", text):
        return status_error(int(status[1]), label, keys)
    if certificate := re.search(r"InvalidCertificate\((?:\s*Other(?:Error)?\()*\s*(\w+)", text):
        kind = certificate[1].removesuffix("Context")
        problem = _CERTIFICATE_PROBLEMS.get(kind, f"is invalid ({kind})")
        if kind in ("UnknownIssuer", "BadSignature") and scheme == "s3":
            problem += ". Give that CA's certificate, in PEM, as AWS_CA_BUNDLE"
        return SourceDeniedError(f"{label}: the endpoint's TLS certificate {problem}")
    cause = next((cause for sign, cause in _CONNECTION_FAILURES.items() if re.search(sign, text)), None)
    return SourceUnavailableError(
        f"{label} cannot be read: {cause or 'the request failed with no HTTP status'}"
    )


@functools.lru_cache(maxsize=256)
def _open(
    scheme: str, bucket: str, items: tuple[tuple[str, str], ...], own_rights: bool
) -> S3Store | GCSStore:
    """Cached, to reuse connections and cloud tokens. Missing settings come from the environment."""
    credentials = dict(items)
    endpoint = credentials.get("AWS_ENDPOINT_URL") or credentials.get("GOOGLE_BASE_URL")
    settings: dict[str, Any]
    if scheme == "s3":
        signer = _s3_signer(credentials)
        settings = {
            "endpoint": endpoint,
            "region": credentials.get("AWS_REGION"),
            "credential_provider": signer,
        }
    else:
        signer = credentials.get("GOOGLE_SERVICE_ACCOUNT_KEY")
        settings = {"base_url": endpoint, "service_account_key": signer}
    unsigned = credentials.get(f"{_PREFIX[scheme]}SKIP_SIGNATURE", "").lower() in ("true", "1")
    if signer or endpoint or unsigned or not own_rights or "AWS_CA_BUNDLE" in credentials:
        # The pod's own identity is never shown to an endpoint that a Secret chose or vouched for.
        settings["skip_signature"] = unsigned or not signer
    options: ClientConfig = {
        "allow_http": True,
        "timeout": timedelta(days=1),
    }  # Transfer has its own timeouts
    if scheme == "s3" and (ca_bundle := credentials.get("AWS_CA_BUNDLE") or _ca_bundle_from_environment()):
        options["root_certificate"] = ca_bundle
    try:
        return (S3Store if scheme == "s3" else GCSStore)(
            bucket,
            client_options=options,
            retry_config={"max_retries": 1},
            **{name: value for name, value in settings.items() if value is not None},
        )
    except (exceptions.BaseError, ValueError):
        raise SourceDeniedError(f"the credentials cannot be read. Check {_KEYS[scheme]}") from None


def _ca_bundle_from_environment() -> str | None:
    """As for AWS's own tools, the variable names a file. A Secret holds the certificates themselves."""
    if not (value := os.environ.get("AWS_CA_BUNDLE")):
        return None
    try:
        # `envFrom` puts a Secret's value in the variable as it is.
        return pem_certificates(value if "-----BEGIN" in value else Path(value).read_text(errors="replace"))
    except OSError as error:
        raise SourceDeniedError(
            f"AWS_CA_BUNDLE names {value}, which cannot be read: {error.strerror}"
        ) from None


def _s3_signer(credentials: Credentials) -> object:
    """Returns a credential provider. To plain settings, obstore adds the environment's session token."""
    key, secret, token = map(
        credentials.get, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    )
    if key and secret:
        return lambda: {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
    if key or secret:
        raise SourceDeniedError("give both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    return None
