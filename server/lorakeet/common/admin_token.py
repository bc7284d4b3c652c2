"""The bearer token with which a deployment's operator, servers and gateways authenticate to each other."""

import hmac
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class AdminToken:
    """Read at each use, since the kubelet replaces the file when its Secret changes."""

    path: Path

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._read()}"}

    def accepts(self, authorization: str) -> bool:
        """With no file, or an empty one, nobody is let in."""
        token = self._read()
        given = authorization.encode(errors="replace")
        return bool(token) and hmac.compare_digest(given, f"Bearer {token}".encode())

    def _read(self) -> str:
        try:
            return self.path.read_text("utf-8-sig", errors="replace").strip()
        except OSError:
            return ""
