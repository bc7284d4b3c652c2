"""Tells the true cause of an obstore error."""

import re

from obstore import exceptions

from lorakeet.storage.errors import (
    TRUST_A_CA,
    SourceDeniedError,
    SourceError,
    SourceUnavailableError,
    status_error,
)
from lorakeet.storage.origins.clouds import Cloud

_METADATA_SERVICE = "/latest/api/token|/latest/meta-data/|/computeMetadata/v1/|api-version=.*resource="
_TIMED_OUT = "TimedOut|kind: Timeout"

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
    _TIMED_OUT: "the connection timed out",
    "kind: Connect": "no connection to the endpoint could be made",
    "IncompleteBody|IncompleteMessage|UnexpectedEof|ConnectionReset": "the connection was cut off",
    "InvalidListResponse": "the endpoint's answer is not a bucket listing",
}


def to_source_error(error: Exception, label: str, cloud: Cloud) -> SourceError:
    """Classifies an obstore error. Its text is never passed on: S3 echoes the key and signature in it."""
    text, keys = str(error), cloud.keys
    if isinstance(error, exceptions.PreconditionError):
        return SourceUnavailableError(f"{label} changed while it was read")
    if "redirect without LOCATION" in text or re.search("AuthorizationHeaderMalformed.*region", text):
        return SourceDeniedError(f"{label} is in another region. Set AWS_REGION to the bucket's")
    if re.search(_METADATA_SERVICE, text):
        silent = ", and the node's metadata service does not answer pods, as with a hop limit of 1"
        return SourceDeniedError(
            f"there are no credentials for {label}{silent if re.search(_TIMED_OUT, text) else ''}. "
            f"Give {keys}, or a cloud identity, or for a public bucket {cloud.prefix}SKIP_SIGNATURE=true"
        )
    if re.search(r"/oauth2/v2\.0/token.*status code: 40[01]", text):
        return SourceDeniedError(
            f"{label}: Microsoft Entra refuses the pod's identity. Check its federated credential"
        )
    if re.search(r"(?s)status code: 400.*<Code>(InvalidAuthenticationInfo|InvalidToken|ExpiredToken)<", text):
        return SourceDeniedError(f"access to {label} is denied (HTTP 400). Check {keys}")
    # A failed listing is a GenericError, whatever its status.
    if status := re.search(r"status code: (\d{3})", text):
        return status_error(int(status[1]), label, keys)
    if certificate := re.search(r"InvalidCertificate\((?:\s*Other(?:Error)?\()*\s*(\w+)", text):
        kind = certificate[1].removesuffix("Context")
        problem = _CERTIFICATE_PROBLEMS.get(kind, f"is invalid ({kind})")
        if kind in ("UnknownIssuer", "BadSignature"):
            problem += f". {TRUST_A_CA}"
        return SourceDeniedError(f"{label}: the endpoint's TLS certificate {problem}")
    cause = next((cause for sign, cause in _CONNECTION_FAILURES.items() if re.search(sign, text)), None)
    return SourceUnavailableError(
        f"{label} cannot be read: {cause or 'the request failed with no HTTP status'}"
    )
