"""Reads and validates the credentials of a source."""

import re
from pathlib import Path

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import CA_KEY, CREDENTIAL_KEYS, DOCKER_CONFIG_KEY
from lorakeet.storage.errors import SourceDeniedError
from lorakeet.storage.trust import pem_certificates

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
    "AZURE_STORAGE_ACCOUNT_NAME": (r"[a-z0-9]{3,24}", "3 to 24 lower-case letters and digits"),
    "AZURE_STORAGE_ACCOUNT_KEY": (
        r"(?=(.{4})+$)[A-Za-z0-9+/]+={0,2}",
        "the key alone, in base64, not a connection string",
    ),
    "AZURE_STORAGE_SAS_TOKEN": (r"\??(\w+=[^&\s]*&)*sig=[!-~]+", "a token such as sv=...&sig=..., not a URL"),
    "AZURE_STORAGE_ENDPOINT": _URL,
    "AZURE_SKIP_SIGNATURE": _BOOLEAN,
    DOCKER_CONFIG_KEY: (r"(?s)\{.*\}", "the JSON that `kubectl create secret docker-registry` writes"),
    "OCI_PLAIN_HTTP": _BOOLEAN,
}


def read_credentials(folder: Path | None) -> Credentials:
    """Reads a mounted Secret, in which each file is a key."""
    files = [folder / key for key in CREDENTIAL_KEYS] if folder else []
    return {file.name: file.read_text("utf-8-sig", errors="replace") for file in files if file.is_file()}


def normalize_credentials(credentials: Credentials, *prefixes: str) -> Credentials:
    """Returns the validated keys that start with one of `prefixes`, such as `AWS_`, and the CA's.

    Surrounding whitespace and quotes are stripped. No real value has them, but `echo` and `--from-env-file`
    leave them in a Secret.
    """
    keys = [key for key in CREDENTIAL_KEYS if key in credentials and key.startswith((*prefixes, CA_KEY))]
    values = {key: credentials[key].strip("\ufeff \t\r\n\"'") for key in keys}
    if values.get("AWS_SESSION_TOKEN") == "":  # tools export it empty beside long-term keys
        del values["AWS_SESSION_TOKEN"]
    for key, value in values.items():
        if not value:
            # Treating it as unset would silently fall back to another endpoint, or to the pod's identity.
            raise SourceDeniedError(f"{key} is empty. Give it a value, or remove it from the Secret")
        if key in (CA_KEY, "AWS_CA_BUNDLE"):
            values[key] = pem_certificates(value, key)
            continue
        pattern, form = _FORMATS.get(key, _ONE_LINE)
        if not re.fullmatch(pattern, value, re.ASCII):
            raise SourceDeniedError(f"{key} must be {form}")
    return values


def is_true(credentials: Credentials, key: str) -> bool:
    return credentials.get(key, "").lower() in ("true", "1")
