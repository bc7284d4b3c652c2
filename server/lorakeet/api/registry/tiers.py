"""Which revisions are in which tier: the disk cache's own account, and a mirror of the engine's."""

from typing import Literal

from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import Residency
from lorakeet.storage.disk import DiskCache

Tier = Literal["disk", "host", "device"]


class Tiers:
    def __init__(self, engine: EngineClient, disk: DiskCache) -> None:
        self.sizes: dict[Tier, dict[str, int]] = {"disk": disk.sizes, "host": {}, "device": {}}
        """Bytes by revision, the slowest tier first."""
        self.updates = 0
        """Rises whenever a tier of the engine changes."""
        engine.subscribe(Residency, self._on_residency)

    def in_memory(self, revision: str) -> bool:
        return revision in self.sizes["device"] or revision in self.sizes["host"]

    def fastest(self, revision: str) -> Tier | None:
        return next((tier for tier in reversed(self.sizes) if revision in self.sizes[tier]), None)

    def held(self) -> dict[str, Tier]:
        return {revision: tier for tier, sizes in self.sizes.items() for revision in sizes}

    def _on_residency(self, event: Residency) -> None:
        self.updates += 1
        if event.size_bytes:
            self.sizes[event.tier][event.revision] = event.size_bytes
        else:
            self.sizes[event.tier].pop(event.revision, None)
