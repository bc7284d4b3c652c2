"""A pod's volumes, as folders."""

import shutil
import tempfile
from pathlib import Path

from tools.local_cluster.layout import Layout
from tools.local_cluster.node import Json
from tools.local_cluster.node.sources import ContainerWaitingError, Sources, downward

_PROJECTED = ("secret", "configMap", "downwardAPI")


class Volumes:
    def __init__(self, layout: Layout, folder: Path, sources: Sources) -> None:
        self.folders: dict[str, Path] = {}
        self._layout = layout
        self._folder = folder
        self._sources = sources
        self._written: dict[str, dict[str, bytes]] = {}

    def sync(self, pod: Json, token: str) -> None:
        """Makes the folders, and brings those that hold Secrets and the like up to date."""
        problem = None
        for volume in pod["spec"].get("volumes", []):
            try:
                self._sync(pod, volume, token)
            except ContainerWaitingError as error:
                problem = f'volume "{volume["name"]}": {error}'
        if problem:
            raise ContainerWaitingError("ContainerCreating", problem)

    def _sync(self, pod: Json, volume: Json, token: str) -> None:
        name = volume["name"]
        folder = self._folder / name
        if claim := volume.get("persistentVolumeClaim"):
            folder = self._layout.claim(pod["metadata"]["namespace"], claim["claimName"])
        folder.mkdir(parents=True, exist_ok=True)
        self.folders[name] = folder
        if "persistentVolumeClaim" in volume or "emptyDir" in volume:
            return
        files: dict[str, bytes] = {}
        for source in volume["projected"]["sources"] if "projected" in volume else [volume]:
            files |= self._files(pod, source, token)
        if files != self._written.get(name):
            _swap_in(folder, files)
            self._written[name] = files

    def _files(self, pod: Json, source: Json, token: str) -> dict[str, bytes]:
        if "serviceAccountToken" in source:
            return {source["serviceAccountToken"]["path"]: token.encode()}
        kind = next((kind for kind in _PROJECTED if kind in source), None)
        if kind is None:
            raise ContainerWaitingError("ContainerCreating", "the local node has no volumes of this type")
        items = source[kind].get("items")
        if kind == "downwardAPI":
            return {item["path"]: downward(pod, item).encode() for item in items}
        data = self._sources.read(kind, pod, source[kind], items and [item["key"] for item in items])
        return {item["path"]: data[item["key"]] for item in items if item["key"] in data} if items else data


def _swap_in(folder: Path, files: dict[str, bytes]) -> None:
    """The kubelet's arrangement, which readers must cope with: each name is a link through `..data`."""
    fresh = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (fresh / name).parent.mkdir(parents=True, exist_ok=True)
        (fresh / name).write_bytes(content)
    (folder / "..next").symlink_to(fresh.name)
    (folder / "..next").replace(folder / "..data")
    names = {path.name for path in fresh.iterdir()}
    present = {path.name for path in folder.iterdir()} - {"..data", fresh.name}
    for name in names - present:
        (folder / name).symlink_to(f"..data/{name}")
    for stale in (folder / name for name in present - names):
        if stale.is_symlink():
            stale.unlink()
        else:
            shutil.rmtree(stale)
