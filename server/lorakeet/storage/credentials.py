"""The keys of a Secret, as a pod is given them."""

from pathlib import Path

from lorakeet.common.catalog import Credentials
from lorakeet.common.sources import CREDENTIAL_KEYS


def read_credentials(folder: Path | None) -> Credentials:
    """Reads a mounted Secret, in which each file is a key."""
    files = [folder / key for key in CREDENTIAL_KEYS] if folder else []
    return {file.name: file.read_text("utf-8-sig", errors="replace") for file in files if file.is_file()}


def tidy(credentials: Credentials) -> Credentials:
    """A Secret made from a file or with `echo` ends each value with a newline."""
    values = {key: credentials.get(key, "").strip() for key in CREDENTIAL_KEYS}
    return {key: value for key, value in values.items() if value}
