"""The API keys that reach everything: those of flags, and of a folder that may change."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path

from lorakeet.common.tenants import key_digest, stored_key_digest

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0


class ApiKeys:
    def __init__(self, keys: Sequence[str], folder: Path | None) -> None:
        self.required = bool(keys or folder)
        """An empty or missing folder still requires a key."""
        self.given = {key_digest(key.encode()) for key in keys}
        self._folder = folder
        self._valid = self.given
        self._problems: set[str] = set()
        if folder:
            self._read(folder)

    def digests(self) -> set[str]:
        if self._folder and time.monotonic() - self._read_at >= _REREAD_SECONDS:
            self._read(self._folder)
        return self._valid

    def _read(self, folder: Path) -> None:
        keys, problems = set(), set()
        for file in folder.glob("*"):
            try:
                digest = stored_key_digest(file.read_bytes())
            except (IsADirectoryError, FileNotFoundError):
                continue  # a mounted Secret also holds folders, and its files vanish while it is updated
            except OSError:
                digest = None
            if digest:
                keys.add(digest)
            else:
                problems.add(f"{file} is not used: it must be readable, and hold one API key in UTF-8")
        if not keys:
            problems.add(f"There is no API key in {folder} (--api-keys-dir)")
        for problem in sorted(problems - self._problems):
            logger.warning("%s", problem)
        self._valid, self._problems, self._read_at = self.given | keys, problems, time.monotonic()
