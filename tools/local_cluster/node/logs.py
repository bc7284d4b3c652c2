"""The one route of the kubelet's that the node serves, for `kubectl logs` and `helm test --logs`."""

import asyncio
import ssl

from aiohttp import web

from tools.local_cluster.layout import KUBELET_PORT, Layout
from tools.local_cluster.node.api import Informer
from tools.local_cluster.node.pod import Pod


async def serve_logs(layout: Layout, manifests: Informer, pods: dict[str, Pod]) -> None:
    async def logs(request: web.Request) -> web.StreamResponse:
        names, query = request.match_info, request.query
        try:
            pod = pods[manifests.items[names["namespace"], names["pod"]]["metadata"]["uid"]]
            container = pod.containers[names["container"]]
            path = container.log(previous=query.get("previous") == "true")
            file = path.open("rb")
        except (KeyError, FileNotFoundError):
            raise web.HTTPBadRequest(text="the container has no log yet") from None
        response = web.StreamResponse()
        await response.prepare(request)
        with file:
            lines = file.readlines()
            await response.write(
                b"".join(lines[max(0, len(lines) - int(query.get("tailLines", len(lines)))) :])
            )
            while (
                query.get("follow") == "true"
                and path == container.log()
                and "running" in container.status["state"]
            ):
                await asyncio.sleep(0.2)
                await response.write(file.read())
        return response

    application = web.Application()
    application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", logs)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(layout.certificate, layout.key)
    await web.TCPSite(runner, layout.address, KUBELET_PORT, ssl_context=tls).start()
