"""One container: its process, probes and restarts, and the status that follows from them."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from tools.local_cluster.lifetime import end_with_parent
from tools.local_cluster.node import Json, launch
from tools.local_cluster.node.actions import Target
from tools.local_cluster.node.api import now
from tools.local_cluster.node.cgroup import Cgroup
from tools.local_cluster.node.sandbox import Sandbox
from tools.local_cluster.node.sources import ContainerWaitingError

_TOKEN_MOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# The kubelet also restarts at once the first time, but then waits ten times as long.
_BACKOFF_SECONDS = (0, 1, 2, 4, 8, 16, 30)
_HEALTHY_SECONDS = 60
_MESSAGE_BYTES = 2048


class Container:
    def __init__(self, pod: Sandbox, spec: Json, restart_policy: str) -> None:
        self.spec = spec
        self._restart_policy = restart_policy
        self.status: Json = {
            "name": spec["name"],
            "image": spec["image"],
            "imageID": "",
            "ready": False,
            "started": False,
            "restartCount": 0,
            "resources": spec["resources"],
            "state": {"waiting": {"reason": "ContainerCreating"}},
        }
        self._pod = pod
        self._cgroup: Cgroup | None = None

    def log(self, previous: bool = False) -> Path:
        """Kept after the pod is deleted, for debugging a failed test."""
        run = self.status["restartCount"] - (previous and "waiting" not in self.status["state"])
        metadata = self._pod.manifest["metadata"]
        name = f"{metadata['namespace']}_{metadata['name']}_{self._pod.folder.name}_{self.spec['name']}_{run}"
        return self._pod.layout.logs / f"{name}.log"

    def resize(self, resources: Json) -> None:
        if resources != self.status["resources"]:
            self._report(resources=resources)
            if self._cgroup:
                self._cgroup.limit(resources["limits"]["cpu"])

    async def run(self) -> bool:
        """Until the restart policy or the pod's deletion ends it. True if the last run succeeded."""
        crashes = 0
        while ready := await self._prepare():
            if "lastState" in self.status:
                self._report(restartCount=self.status["restartCount"] + 1)
            began = time.monotonic()
            ended = {"terminated": await self._run_once(*ready)}
            self._report(state=ended, ready=False, started=False)
            succeeded: bool = ended["terminated"]["exitCode"] == 0
            again = self._restart_policy == "Always" or (
                self._restart_policy == "OnFailure" and not succeeded
            )
            if self._pod.ending.is_set() or not again:
                return succeeded
            crashes = 0 if time.monotonic() - began > _HEALTHY_SECONDS else crashes
            delay = _BACKOFF_SECONDS[min(crashes, len(_BACKOFF_SECONDS) - 1)]
            crashes += 1
            waiting = {
                "reason": "CrashLoopBackOff",
                "message": f"back-off {delay}s restarting failed container",
            }
            self._report(state={"waiting": waiting}, lastState=ended)
            if delay:
                await self._pod.pause(delay)
        return False

    def _report(self, **fields: object) -> None:
        self.status |= fields
        self._pod.changed.set()

    async def _prepare(self) -> tuple[list[str], Target] | None:
        """Waits for whatever the container lacks. None if the pod is deleted first."""
        pod = self._pod
        while not pod.ending.is_set():
            try:
                root = self._mount()
                own = launch.variables(pod.manifest, self.spec, pod.sources)
                command = launch.command(self.spec, own, root, json.loads(pod.layout.stand_ins.read_text()))
            except ContainerWaitingError as error:
                self._report(state={"waiting": error.waiting})
                await pod.pause(0.2)
                continue
            # Never left unset: clients would fall back on the developer's own clusters.
            kubeconfig = pod.kubeconfig if _TOKEN_MOUNT in root.mount_paths else Path(os.devnull)
            environment = launch.environment(own, root, pod.address, kubeconfig)
            return command, Target(self.spec, pod.address, root, environment)
        return None

    def _mount(self) -> launch.Root:
        self._pod.sync_volumes()
        mounts = {mount["mountPath"]: mount for mount in self.spec.get("volumeMounts", [])}
        message_path = self.spec["terminationMessagePath"]
        root = launch.Root(self._pod.folder / self.spec["name"], [*mounts, message_path])
        for path, mount in sorted(mounts.items()):
            link, source = (
                root.path(path),
                self._pod.volumes.folders[mount["name"]] / mount.get("subPath", ""),
            )
            if not source.exists():
                source.mkdir(parents=True)
            if not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(source)
        root.path(message_path).parent.mkdir(parents=True, exist_ok=True)
        root.path(message_path).write_text("")
        return root

    async def _run_once(self, command: list[str], target: Target) -> Json:
        began = now()
        if cpu := self.status["resources"].get("limits", {}).get("cpu"):
            self._cgroup = await Cgroup.create(f"lorakeet-{self._pod.folder.name}-{self.spec['name']}", cpu)
        try:
            code = await self._run_process(command, target)
            outcome = {"exitCode": code, "reason": "Error" if code else "Completed"}
            outcome["message"] = self._termination_message(target.root, failed=code != 0)
        except OSError as error:
            outcome = {"exitCode": 128, "reason": "StartError", "message": str(error)}
        finally:
            cgroup, self._cgroup = self._cgroup, None
            if cgroup:
                await cgroup.remove()
        return outcome | {"startedAt": began, "finishedAt": now()}

    async def _run_process(self, command: list[str], target: Target) -> int:
        with self.log().open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=target.environment,
                cwd=target.root.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=self._enter,
            )
        self._report(state={"running": {"startedAt": now()}}, containerID=f"process://{process.pid}")
        watchers = [
            asyncio.create_task(watch(process, target))
            for watch in (self._probe, self._terminate_on_deletion)
        ]
        try:
            code = await process.wait()
        finally:
            for watcher in watchers:
                watcher.cancel()
            # Kill the whole process group, as stopping a container would.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return code if code >= 0 else 128 - code

    def _enter(self) -> None:
        end_with_parent()
        if self._cgroup:
            self._cgroup.join()

    def _termination_message(self, root: launch.Root, failed: bool) -> str:
        message = root.path(self.spec["terminationMessagePath"]).read_bytes()
        if not message and failed and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = self.log().read_bytes()
        return message[-_MESSAGE_BYTES:].decode(errors="replace")

    async def _probe(self, process: asyncio.subprocess.Process, target: Target) -> None:
        if "startupProbe" not in self.spec or await anext(target.probe_results(self.spec["startupProbe"])):
            self._report(started=True, ready="readinessProbe" not in self.spec)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._probe_readiness(target))
                group.create_task(self._probe_liveness(process, target))
        else:
            await self._terminate(process, target)

    async def _probe_readiness(self, target: Target) -> None:
        if probe := self.spec.get("readinessProbe"):
            async for passed in target.probe_results(probe):
                self._report(ready=passed)

    async def _probe_liveness(self, process: asyncio.subprocess.Process, target: Target) -> None:
        if probe := self.spec.get("livenessProbe"):
            async for passed in target.probe_results(probe):
                if not passed and not self._pod.ending.is_set():
                    await self._terminate(process, target)
                    return

    async def _terminate_on_deletion(self, process: asyncio.subprocess.Process, target: Target) -> None:
        await self._pod.ending.wait()
        await self._terminate(process, target)

    async def _terminate(self, process: asyncio.subprocess.Process, target: Target) -> None:
        """The hook and the signal share the grace period, which a second deletion can shorten."""
        began = time.monotonic()
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            await target.perform(hook, self._pod.grace_seconds)
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
            while time.monotonic() - began < self._pod.grace_seconds:
                await asyncio.sleep(0.1)
            process.kill()
