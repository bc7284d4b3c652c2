"""Errors in fetching from a source. Messages never quote credentials or a remote server's response."""

import re
import ssl
from collections.abc import Mapping

from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.common.sources import CA_KEY


class SourceError(LorakeetError):
    """The files could not be fetched."""


class SourceNotFoundError(SourceError):
    """Nothing is there, or not what was asked for."""


class SourceDeniedError(SourceError):
    """The credentials are missing, malformed or refused."""


class SourceUnavailableError(SourceError):
    """The source is down, slow, or was being written to. Trying again may help."""


class RateLimitedError(SourceUnavailableError):
    """The server has said how long to wait."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message)
        self.seconds = seconds


class RevisionLostError(SourceError):
    """The source no longer holds the pinned bytes."""


class DiskFullError(SourceError):
    """There is no room for the files, or the cache cannot be written."""


class InvalidImageError(AdapterError):
    """What a registry holds cannot be unpacked, or must not be. Trying again does not help."""


TRUST_A_CA = (
    f"To trust a private CA, put its certificate in the Secret as {CA_KEY}, or name its file in "
    "LORAKEET_CA_BUNDLE (spec.caBundle)"
)


def status_error(status: int, what: str, keys: str, headers: Mapping[str, str] | None = None) -> SourceError:
    """Maps an HTTP status to an error. `keys` names the credentials to check if access is denied."""
    if status == 404:
        return SourceNotFoundError(f"{what} does not exist. Check its spelling")
    if status in (401, 403):
        return SourceDeniedError(f"access to {what} is denied (HTTP {status}). Check {keys}")
    if status == 429 and (seconds := _seconds_to_wait(headers or {})) is not None:
        return RateLimitedError(
            f"{what} is rate-limited (HTTP 429) for another {seconds} s. Anonymous callers get the lowest "
            f"limits: check {keys}",
            seconds,
        )
    return SourceUnavailableError(f"{what} answered with HTTP {status}")


def _seconds_to_wait(headers: Mapping[str, str]) -> int | None:
    """The hub sends `RateLimit: "api";r=0;t=55`, and registries send `Retry-After: 55`."""
    reset = re.search(r";\s*t\s*=\s*([0-9]{1,6})\b", headers.get("RateLimit", ""))
    found = reset or re.fullmatch(r"([0-9]{1,6})", headers.get("Retry-After", ""))
    return int(found[1]) if found else None


def connection_error(error: BaseException, what: str) -> SourceError:
    """For a request of Python's own HTTP clients that got no answer."""
    cause: BaseException | None = error
    while cause and not isinstance(getattr(cause, "verify_message", None), str):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return SourceUnavailableError(f"{what} cannot be reached ({type(error).__name__})")
    unknown_issuer = re.search("issuer|self.signed", cause.verify_message)
    return SourceDeniedError(
        f"{what}: the server's TLS certificate is not trusted ({cause.verify_message.rstrip('.')})"
        + (f". {TRUST_A_CA}" if unknown_issuer else "")
    )
