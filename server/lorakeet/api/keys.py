"""API keys, from flags and from a folder that may change."""

import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path

from lorakeet.api.errors import ApiError

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0


def _digest(key: bytes) -> bytes:
    """Comparing digests, not keys, keeps the time of a comparison from leaking a key."""
    return hashlib.sha256(key.strip()).digest()


class ApiKeys:
    """With no keys and no folder, no key is required. An empty or missing folder still requires one."""

    def __init__(self, keys: Sequence[str], folder: Path | None) -> None:
        self._given = {_digest(key.encode()) for key in keys}
        self._folder = folder
        self._valid = self._given
        self._problems: set[str] = set()
        if folder:
            self._read(folder)

    def check(self, authorization: str) -> None:
        if not self._given and not self._folder:
            return
        if self._folder and time.monotonic() - self._read_at >= _REREAD_SECONDS:
            self._read(self._folder)
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer" or not key.strip() or _digest(key.encode("latin-1")) not in self._valid:
            message = "give a valid API key, in the header `Authorization: Bearer KEY`"
            raise ApiError(message, status=401, code="invalid_api_key")

    def _read(self, folder: Path) -> None:
        keys, problems = set(), set()
        for file in folder.glob("*"):
            try:
                key = file.read_text("utf-8-sig").strip()
            except (IsADirectoryError, FileNotFoundError):
                continue  # a mounted Secret also holds folders, and its files vanish while it is updated
            except (OSError, UnicodeError):
                key = ""
            if key and key.isprintable():
                keys.add(_digest(key.encode()))
            else:
                problems.add(f"{file} is not used: it must be readable, and hold one API key in UTF-8")
        if not keys:
            problems.add(f"There is no API key in {folder} (--api-keys-dir)")
        for problem in sorted(problems - self._problems):
            logger.warning("%s", problem)
        self._valid, self._problems, self._read_at = self._given | keys, problems, time.monotonic()
