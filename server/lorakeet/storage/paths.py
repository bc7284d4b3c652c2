"""The folders of this machine that sources are read from and cached in."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StoragePaths:
    cache_dir: Path | None = None
    """None: the user's cache folder, and for a model on the hub the cache that other programs share."""
    claims_dir: Path | None = None
    """`pvc://CLAIM/x` is `claims_dir/CLAIM/x`."""
    model_cache_dir: Path | None = None
    """Takes the place of `cache_dir` for base models."""

    # A change to the layout under one of these takes a new version, so that releases can share a cache.
    @property
    def adapters(self) -> Path:
        return _root(self.cache_dir) / "adapters" / "v1"

    @property
    def models(self) -> Path:
        return _root(self.model_cache_dir or self.cache_dir) / "models" / "v1"

    @property
    def hub(self) -> Path | None:
        chosen = self.model_cache_dir or self.cache_dir
        return _root(chosen) / "hub" if chosen else None


def _root(chosen: Path | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lorakeet")
    return (chosen or default).expanduser().absolute()
