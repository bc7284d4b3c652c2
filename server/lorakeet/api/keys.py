"""The keys that callers may give."""

import codecs
import contextlib
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

from lorakeet.api.errors import ApiError

_REREAD_SECONDS = 1.0


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that the time taken says nothing of a key."""
    return hashlib.sha256(key.strip()).digest()


class ApiKeys:
    """With no key and no folder, anyone may call. An empty or missing folder lets nobody in by itself."""

    def __init__(self, keys: Sequence[str], folder: Path | None) -> None:
        self._given = {_digest(key.encode()) for key in keys}
        self._folder = folder
        self._valid = self._given
        self._read_at = -_REREAD_SECONDS

    def check(self, authorization: str) -> None:
        if not self._given and not self._folder:
            return
        if self._folder and time.monotonic() - self._read_at >= _REREAD_SECONDS:
            self._valid = self._given | _read(self._folder)
            self._read_at = time.monotonic()
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not key.strip() or _digest(key.encode("latin-1")) not in self._valid:
            message = "give a valid API key, in the header `Authorization: Bearer KEY`"
            raise ApiError(message, status=401, code="invalid_api_key")


def _read(folder: Path) -> set[bytes]:
    keys = set()
    for file in folder.glob("*"):
        # A mounted Secret also holds folders, and its files vanish while it is updated.
        with contextlib.suppress(OSError):
            keys.add(_digest(file.read_bytes().removeprefix(codecs.BOM_UTF8)))
    return keys
