"""Errors in fetching from a source. Messages never quote credentials or a remote server's response."""

import ssl

from lorakeet.common.errors import LorakeetError


class SourceError(LorakeetError):
    """The files could not be fetched."""


class SourceNotFoundError(SourceError):
    """Nothing is there, or not what was asked for."""


class SourceDeniedError(SourceError):
    """The credentials are missing, malformed or refused."""


class SourceUnavailableError(SourceError):
    """The source is down, slow, or was being written to. Trying again may help."""


class RevisionLostError(SourceError):
    """The source no longer holds the pinned bytes."""


class DiskFullError(SourceError):
    """There is no room for the files, or the cache cannot be written."""


def status_error(status: int, what: str, keys: str) -> SourceError:
    """Maps an HTTP status to an error. `keys` names the credentials to check if access is denied."""
    if status == 404:
        return SourceNotFoundError(f"{what} does not exist. Check its spelling")
    if status in (401, 403):
        return SourceDeniedError(f"access to {what} is denied (HTTP {status}). Check {keys}")
    return SourceUnavailableError(f"{what} answered with HTTP {status}")


def certificate_problem(error: BaseException) -> str | None:
    """Describes the failed verification of a TLS certificate, if that is what led to `error`."""
    cause: BaseException | None = error
    while cause and not isinstance(getattr(cause, "verify_message", None), str):
        cause = cause.__cause__ or cause.__context__
    if not isinstance(cause, ssl.SSLCertVerificationError):
        return None
    return (
        f"the server's TLS certificate is not trusted ({cause.verify_message}). "
        "To trust a private CA, set SSL_CERT_FILE in the server's environment"
    )
