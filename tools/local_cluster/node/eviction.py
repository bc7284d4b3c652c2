"""Eviction of a pod whose emptyDirs outgrow its limit of ephemeral storage."""

import asyncio
import contextlib
from pathlib import Path

from kubernetes.utils.quantity import parse_quantity

from tools.local_cluster.node.sandbox import Sandbox


async def evict_when_full(pod: Sandbox) -> None:
    spec = pod.manifest["spec"]
    limits = (each["resources"].get("limits", {}).get("ephemeral-storage", 0) for each in spec["containers"])
    if not (limit := sum(map(parse_quantity, limits))):
        return
    names = [each["name"] for each in spec.get("volumes", []) if each.get("emptyDir") == {}]
    while sum(_size(folder) for name, folder in pod.volumes.folders.items() if name in names) <= limit:
        await asyncio.sleep(1)
    message = f"The pod's ephemeral storage is over its limit of {limit} bytes."
    pod.status |= {"reason": "Evicted", "message": message}
    pod.kill()


def _size(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return sum(file.lstat().st_size for file in folder.rglob("*"))
    return 0
