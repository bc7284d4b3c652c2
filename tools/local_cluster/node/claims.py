"""Gives every claim a volume. The controller manager then binds the two."""

from tools.local_cluster.layout import Layout
from tools.local_cluster.node import Json
from tools.local_cluster.node.api import Api, Informer


class Provisioner:
    def __init__(self, claims: Informer, layout: Layout, api: Api) -> None:
        self._claims = claims
        self._layout = layout
        self._api = api
        self._served: set[str] = set()

    async def sync(self) -> None:
        for claim in list(self._claims.items.values()):
            if claim["metadata"]["uid"] not in self._served and not claim["spec"].get("volumeName"):
                self._served.add(claim["metadata"]["uid"])
                await self._provision(claim["metadata"], claim["spec"])

    async def _provision(self, metadata: Json, spec: Json) -> None:
        folder = self._layout.claim(metadata["namespace"], metadata["name"])
        folder.mkdir(parents=True, exist_ok=True)
        volume = {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "storageClassName": spec.get("storageClassName", ""),
            "hostPath": {"path": str(folder)},
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        }
        name = f"pvc-{metadata['uid']}"
        await self._api.write("POST", "persistentvolumes", {"metadata": {"name": name}, "spec": volume})
