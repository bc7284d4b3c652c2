"""One pod, from its arrival on the node to the removal of its object."""

import asyncio
import copy
import shutil

from tools.local_cluster.node import Json
from tools.local_cluster.node.api import Api, now, path_of
from tools.local_cluster.node.container import Container
from tools.local_cluster.node.eviction import evict_when_full
from tools.local_cluster.node.sandbox import Sandbox

_TOKEN_SECONDS = 365 * 24 * 3600


class Pod:
    def __init__(self, sandbox: Sandbox, api: Api) -> None:
        self._sandbox = sandbox
        self._api = api
        self._phase = "Pending"
        self._initialized = False
        self._conditions: dict[str, Json] = {}
        spec = sandbox.manifest["spec"]
        policy = spec["restartPolicy"]
        init_policy = "Never" if policy == "Never" else "OnFailure"
        self._init = [Container(sandbox, each, init_policy) for each in spec.get("initContainers", [])]
        self._main = [Container(sandbox, each, policy) for each in spec["containers"]]
        self.containers = {container.spec["name"]: container for container in self._init + self._main}

    def update(self, manifest: Json) -> None:
        self._sandbox.update(manifest)
        for spec in manifest["spec"]["containers"]:
            self.containers[spec["name"]].resize(spec["resources"])

    def abandon(self) -> None:
        """Kills the pod with no grace period, because its object was force-deleted."""
        self._sandbox.kill()
        self._sandbox.deleted.set()

    async def run(self) -> None:
        path = path_of("pods", self._sandbox.manifest)
        self._sandbox.folder.mkdir()
        await self._fetch_token()
        async with asyncio.TaskGroup() as group:
            reporter = group.create_task(self._status_loop(path))
            evictor = group.create_task(evict_when_full(self._sandbox))
            succeeded = await self._run_containers() and "reason" not in self._sandbox.status
            self._phase = "Succeeded" if succeeded else "Failed"
            reporter.cancel()
            evictor.cancel()
        await self._report(path, self._status())
        await self._sandbox.deleted.wait()
        shutil.rmtree(self._sandbox.folder, ignore_errors=True)
        uid = self._sandbox.manifest["metadata"]["uid"]
        await self._api.write("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    async def _fetch_token(self) -> None:
        sandbox = self._sandbox
        metadata, account = sandbox.manifest["metadata"], sandbox.manifest["spec"]["serviceAccountName"]
        bound = {"apiVersion": "v1", "kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        path = f"namespaces/{metadata['namespace']}/serviceaccounts/{account}/token"
        request = {"spec": {"expirationSeconds": _TOKEN_SECONDS, "boundObjectRef": bound}}
        if granted := await self._api.write("POST", path, request):
            sandbox.token = granted["status"]["token"]
        sandbox.layout.write_kubeconfig(sandbox.kubeconfig, sandbox.token, metadata["namespace"])

    async def _run_containers(self) -> bool:
        for container in self._init:
            if not await container.run():
                return False
            container.status["ready"] = True
        self._initialized = True
        async with asyncio.TaskGroup() as group:
            runs = [group.create_task(container.run()) for container in self._main]
        return all(run.result() for run in runs)

    async def _status_loop(self, path: str) -> None:
        reported = None
        while True:
            self._sandbox.changed.clear()
            if (status := self._status()) != reported:
                await self._report(path, status)
                reported = status
            await self._sandbox.changed.wait()

    async def _report(self, path: str, status: Json) -> None:
        patch = {"metadata": {"uid": self._sandbox.manifest["metadata"]["uid"]}, "status": status}
        await self._api.write("PATCH", f"{path}/status", patch)

    def _status(self) -> Json:
        if self._phase == "Pending" and all("containerID" in each.status for each in self._main):
            self._phase = "Running"
        ready = all(each.status["ready"] for each in self._main)
        for kind, holds in (("Initialized", self._initialized), ("ContainersReady", ready), ("Ready", ready)):
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": now()}
        return self._sandbox.status | {
            "phase": self._phase,
            "conditions": list(self._conditions.values()),
            "initContainerStatuses": [copy.copy(each.status) for each in self._init],
            "containerStatuses": [copy.copy(each.status) for each in self._main],
        }
