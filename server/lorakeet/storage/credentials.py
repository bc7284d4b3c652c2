"""Reads and validates the credentials of a source."""

import base64
import re
import ssl
from pathlib import Path

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import CREDENTIAL_KEYS
from lorakeet.storage.errors import SourceDeniedError

_ONE_LINE = r"[ -~]+", "one line of ASCII"
_URL = r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?(/[\w./-]*)?", "a URL such as https://storage.example.com"
_BOOLEAN = r"(?i)true|false|1|0", "true or false"
_FORMATS = {
    "HF_ENDPOINT": _URL,
    "AWS_ENDPOINT_URL": _URL,
    "AWS_REGION": (r"[\w-]+", "a name such as us-east-1"),
    "AWS_SKIP_SIGNATURE": _BOOLEAN,
    "GOOGLE_BASE_URL": _URL,
    "GOOGLE_SKIP_SIGNATURE": _BOOLEAN,
    "GOOGLE_SERVICE_ACCOUNT_KEY": (r"(?s)\{.*\}", "the JSON of a service account's key"),
}


def read_credentials(folder: Path | None) -> Credentials:
    """Reads a mounted Secret, in which each file is a key."""
    files = [folder / key for key in CREDENTIAL_KEYS] if folder else []
    return {file.name: file.read_text("utf-8-sig", errors="replace") for file in files if file.is_file()}


def normalize_credentials(credentials: Credentials, prefix: str) -> Credentials:
    """Returns the validated keys that start with `prefix`, such as `AWS_`.

    Surrounding whitespace and quotes are stripped. No real value has them, but `echo` and `--from-env-file`
    leave them in a Secret.
    """
    keys = [key for key in CREDENTIAL_KEYS if key in credentials and key.startswith(prefix)]
    values = {key: credentials[key].strip("\ufeff \t\r\n\"'") for key in keys}
    if values.get("AWS_SESSION_TOKEN") == "":  # tools export it empty beside long-term keys
        del values["AWS_SESSION_TOKEN"]
    for key, value in values.items():
        if not value:
            # Treating it as unset would silently fall back to another endpoint, or to the pod's identity.
            raise SourceDeniedError(f"{key} is empty. Give it a value, or remove it from the Secret")
        if key == "AWS_CA_BUNDLE":
            values[key] = pem_certificates(value)
            continue
        pattern, form = _FORMATS.get(key, _ONE_LINE)
        if not re.fullmatch(pattern, value, re.ASCII):
            raise SourceDeniedError(f"{key} must be {form}")
    return values


def pem_certificates(text: str) -> str:
    """The certificates in AWS_CA_BUNDLE, rewrapped. Other text and the kind of line break are ignored."""
    bodies = re.findall(
        r"-----BEGIN CERTIFICATE-----([^-]*)-----END CERTIFICATE-----", text.replace("\\n", "\n")
    )
    if not bodies:
        raise SourceDeniedError(
            "AWS_CA_BUNDLE has no PEM certificate (-----BEGIN CERTIFICATE-----). In a Secret it holds the "
            "file's content: use --from-file=AWS_CA_BUNDLE=ca.crt"
        )
    try:
        certificates = [base64.b64decode(body) for body in bodies]
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=b"".join(certificates))
    except (ValueError, ssl.SSLError):
        raise SourceDeniedError("AWS_CA_BUNDLE has a certificate that cannot be parsed") from None
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates))
