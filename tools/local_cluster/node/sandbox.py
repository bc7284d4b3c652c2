"""What the containers of one pod share: its address, folder, volumes and token, and word of its deletion."""

import asyncio
import contextlib

from tools.local_cluster.layout import Layout
from tools.local_cluster.node import Json
from tools.local_cluster.node.api import now
from tools.local_cluster.node.sources import ContainerWaitingError, Sources
from tools.local_cluster.node.volumes import Volumes


class Sandbox:
    def __init__(self, manifest: Json, address: str, layout: Layout, sources: Sources) -> None:
        self.address = address
        self.layout = layout
        self.sources = sources
        # Short, since the path of a socket under it may have only 107 bytes.
        self.folder = layout.pods / manifest["metadata"]["uid"][:8]
        self.kubeconfig = self.folder / ".kubeconfig"
        self.volumes = Volumes(layout, self.folder / ".volumes", sources)
        self.token = ""
        self.status = {"podIP": address, "hostIP": layout.address, "startTime": now()}
        self.changed = asyncio.Event()
        self.ending = asyncio.Event()
        self.deleted = asyncio.Event()
        """An evicted pod ends long before this."""
        self.update(manifest)

    def update(self, manifest: Json) -> None:
        self.manifest: Json = manifest | {"status": self.status}
        self.grace_seconds: int = manifest["metadata"].get(
            "deletionGracePeriodSeconds", manifest["spec"]["terminationGracePeriodSeconds"]
        )
        if "deletionTimestamp" in manifest["metadata"]:
            self.ending.set()
            self.deleted.set()
        elif self.volumes.folders:
            # A running pod keeps the last content of a Secret that has gone.
            with contextlib.suppress(ContainerWaitingError):
                self.sync_volumes()

    def kill(self) -> None:
        """Ends the containers with no grace period."""
        self.grace_seconds = 0
        self.ending.set()

    def sync_volumes(self) -> None:
        self.volumes.sync(self.manifest, self.token)

    async def pause(self, seconds: float) -> None:
        """Sleeps, unless the pod is deleted."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ending.wait(), seconds)
