"""One pod, from its arrival on the node to the removal of its object."""

import asyncio
import contextlib
import copy
import shutil

from tools.local_cluster.layout import Layout
from tools.local_cluster.node import Json
from tools.local_cluster.node.api import Api, now, path_of
from tools.local_cluster.node.container import Container
from tools.local_cluster.node.sources import NotYetError, Sources
from tools.local_cluster.node.volumes import Volumes

_TOKEN_SECONDS = 365 * 24 * 3600


class Pod:
    def __init__(self, manifest: Json, address: str, layout: Layout, api: Api, sources: Sources) -> None:
        self.address = address
        self.layout = layout
        self.sources = sources
        # Short, since the path of a socket under it may have only 107 bytes.
        self.folder = layout.pods / manifest["metadata"]["uid"][:8]
        self.kubeconfig = self.folder / ".kubeconfig"
        self.volumes = Volumes(layout, self.folder / ".volumes", sources)
        self.changed = asyncio.Event()
        self.ending = asyncio.Event()
        self._api = api
        self._token = ""
        self._phase = "Pending"
        self._initialized = False
        self._conditions: dict[str, Json] = {}
        self._fixed_status = {"podIP": address, "hostIP": layout.address, "startTime": now()}
        spec = manifest["spec"]
        policy = spec["restartPolicy"]
        init_policy = "Never" if policy == "Never" else "OnFailure"
        self._init = [Container(self, each, init_policy) for each in spec.get("initContainers", [])]
        self._main = [Container(self, each, policy) for each in spec["containers"]]
        self.containers = {container.spec["name"]: container for container in self._init + self._main}
        self.update(manifest)

    def update(self, manifest: Json) -> None:
        self.manifest = manifest | {"status": self._fixed_status}
        self.grace_seconds: int = manifest["metadata"].get(
            "deletionGracePeriodSeconds", manifest["spec"]["terminationGracePeriodSeconds"]
        )
        for spec in manifest["spec"]["containers"]:
            self.containers[spec["name"]].resize(spec["resources"])
        if "deletionTimestamp" in manifest["metadata"]:
            self.ending.set()
        elif self.volumes.folders:
            # A running pod keeps the last content of a Secret that has gone.
            with contextlib.suppress(NotYetError):
                self.sync_volumes()

    def abandon(self) -> None:
        """Its object is gone, so there is no grace."""
        self.grace_seconds = 0
        self.ending.set()

    def sync_volumes(self) -> None:
        self.volumes.sync(self.manifest, self._token)

    async def pause(self, seconds: float) -> None:
        """Sleeps, unless the pod is deleted."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.ending.wait(), seconds)

    async def run(self) -> None:
        path = path_of("pods", self.manifest)
        self.folder.mkdir()
        await self._fetch_token()
        async with asyncio.TaskGroup() as group:
            reporter = group.create_task(self._keep_reporting(path))
            self._phase = "Succeeded" if await self._run_containers() else "Failed"
            reporter.cancel()
        await self._report(path, self._status())
        await self.ending.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        uid = self.manifest["metadata"]["uid"]
        await self._api.write("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    async def _fetch_token(self) -> None:
        metadata, account = self.manifest["metadata"], self.manifest["spec"]["serviceAccountName"]
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        path = f"namespaces/{metadata['namespace']}/serviceaccounts/{account}/token"
        request = {"spec": {"expirationSeconds": _TOKEN_SECONDS, "boundObjectRef": bound}}
        if granted := await self._api.write("POST", path, request):
            self._token = granted["status"]["token"]
        self.layout.write_kubeconfig(self.kubeconfig, self._token, metadata["namespace"])

    async def _run_containers(self) -> bool:
        for container in self._init:
            if not await container.run():
                return False
            container.status["ready"] = True
        self._initialized = True
        async with asyncio.TaskGroup() as group:
            runs = [group.create_task(container.run()) for container in self._main]
        return all(run.result() for run in runs)

    async def _keep_reporting(self, path: str) -> None:
        reported = None
        while True:
            self.changed.clear()
            if (status := self._status()) != reported:
                await self._report(path, status)
                reported = status
            await self.changed.wait()

    async def _report(self, path: str, status: Json) -> None:
        patch = {"metadata": {"uid": self.manifest["metadata"]["uid"]}, "status": status}
        await self._api.write("PATCH", f"{path}/status", patch)

    def _status(self) -> Json:
        if self._phase == "Pending" and all("containerID" in each.status for each in self._main):
            self._phase = "Running"
        ready = all(each.status["ready"] for each in self._main)
        for kind, holds in (("Initialized", self._initialized), ("ContainersReady", ready), ("Ready", ready)):
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": now()}
        return self._fixed_status | {
            "phase": self._phase,
            "conditions": list(self._conditions.values()),
            "initContainerStatuses": [copy.copy(each.status) for each in self._init],
            "containerStatuses": [copy.copy(each.status) for each in self._main],
        }
