"""Private CAs, from a Secret or for the whole server. They are trusted besides the system's."""

import base64
import functools
import os
import re
import ssl
from pathlib import Path

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import CA_KEY
from lorakeet.storage.errors import SourceDeniedError

CA_VARIABLE = "LORAKEET_CA_BUNDLE"


def private_cas(credentials: Credentials) -> str:
    """The PEM certificates that count for a source with these normalized credentials."""
    return credentials.get(CA_KEY, "") + cas_from_environment(CA_VARIABLE)


def cas_from_environment(variable: str) -> str:
    """The variable names a file, or holds the certificates themselves, as `envFrom` leaves a Secret's."""
    if not (value := os.environ.get(variable)):
        return ""
    if "-----BEGIN" in value:
        return pem_certificates(value, variable)
    try:
        found = Path(value).stat()
        return _read_bundle(value, variable, (found.st_ino, found.st_mtime_ns, found.st_size))
    except OSError as error:
        raise SourceDeniedError(f"{variable} names {value}, which cannot be read: {error.strerror}") from None


@functools.lru_cache(maxsize=4)
def _read_bundle(path: str, variable: str, version: tuple[int, ...]) -> str:
    """`version` only keys the cache, so that a rotated CA is read again."""
    return pem_certificates(Path(path).read_text(errors="replace"), variable)


@functools.lru_cache(maxsize=64)
def ssl_context(cas: str) -> ssl.SSLContext:
    """Cached, since loading the system's CAs takes tens of milliseconds."""
    context = ssl.create_default_context()
    if cas:
        context.load_verify_locations(cadata=cas)
    return context


@functools.lru_cache(maxsize=256)
def pem_certificates(text: str, key: str) -> str:
    """The certificates in `key`'s value, rewrapped. Other text and the kind of line break are ignored."""
    bodies = re.findall(
        r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----", text.replace("\\n", "\n")
    )
    if not bodies:
        raise SourceDeniedError(
            f"{key} has no PEM certificate (-----BEGIN CERTIFICATE-----). In a Secret it holds the "
            "file's content: use --from-file"
        )
    try:
        certificates = [base64.b64decode(body) for body in bodies]
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates))
    except (ValueError, ssl.SSLError):
        raise SourceDeniedError(f"{key} has a certificate that cannot be parsed") from None
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates))
