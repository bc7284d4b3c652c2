"""Registers the node, then keeps pods, Services and claims in step with the API server until SIGTERM."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import sys
from pathlib import Path

from tools.local_cluster.layout import KUBELET_PORT, NODE_NAME, Layout
from tools.local_cluster.node.api import Api, Informer
from tools.local_cluster.node.claims import Provisioner
from tools.local_cluster.node.logs import serve_logs
from tools.local_cluster.node.pod import Pod
from tools.local_cluster.node.sandbox import Sandbox
from tools.local_cluster.node.services import Forwarder
from tools.local_cluster.node.sources import CAPACITY, Sources


async def register(api: Api, layout: Layout) -> None:
    labels = {"kubernetes.io/hostname": NODE_NAME, "kubernetes.io/os": "linux"}
    status = {
        "capacity": CAPACITY,
        "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [{"type": "InternalIP", "address": layout.address}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
    }
    await api.write("POST", "nodes", {"metadata": {"name": NODE_NAME, "labels": labels}, "status": status})
    # Every new node is tainted as not ready, and the controller that would lift that is off.
    await api.write("PATCH", f"nodes/{NODE_NAME}", {"spec": {"taints": None}})


async def run(api: Api, layout: Layout) -> None:
    sources = Sources()
    manifests, claims = Informer("pods", f"spec.nodeName={NODE_NAME}"), Informer("persistentvolumeclaims")
    forwarder, provisioner = Forwarder(sources.services, manifests), Provisioner(claims, layout, api)
    addresses = map(str, ipaddress.ip_network(layout.pod_range).hosts())
    pods: dict[str, Pod] = {}
    changed = asyncio.Event()
    await serve_logs(layout, manifests, pods)
    await register(api, layout)
    async with asyncio.TaskGroup() as group:
        for mirror in (manifests, claims, sources.secrets, sources.config_maps, sources.services):
            group.create_task(mirror.follow(api, changed.set))
        while await changed.wait():
            changed.clear()
            wanted = {manifest["metadata"]["uid"]: manifest for manifest in manifests.items.values()}
            for uid in pods.keys() - wanted.keys():
                pods.pop(uid).abandon()
            for uid, manifest in wanted.items():
                if uid in pods:
                    pods[uid].update(manifest)
                else:
                    pods[uid] = Pod(Sandbox(manifest, next(addresses), layout, sources), api)
                    group.create_task(pods[uid].run())
            await forwarder.sync()
            await provisioner.sync()


async def main(layout: Layout) -> None:
    api = Api(layout)
    async with api.session:
        node = asyncio.create_task(run(api, layout))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, node.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await node


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(main(Layout(Path(sys.argv[1]), sys.argv[2])))
