"""The operator's process: kopf's watches, the controller, and `/healthz` and `/metrics`."""

import asyncio
import contextlib
import gc
import itertools
import sys
from typing import Any

import aiohttp
import kopf
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from lorakeet_operator import kinds
from lorakeet_operator.reconcile.controller import Controller
from lorakeet_operator.reconcile.kube import KubeClient
from lorakeet_operator.resources import names
from lorakeet_operator.settings import Settings

_API_SERVER_DEPTH = 10_000
"""The deepest JSON that the API server stores. One object too deep to parse would fail a whole list."""


async def run(settings: Settings) -> None:
    """Runs until SIGTERM. If kopf or the controller fails, the process exits and Kubernetes restarts it."""
    sys.setrecursionlimit(sys.getrecursionlimit() + _API_SERVER_DEPTH)
    # Most objects are long-lived (imports and the cache), so frequent garbage collection only wastes time.
    gc.freeze()
    gc.set_threshold(50_000)
    async with contextlib.AsyncExitStack() as stack:
        kube = await KubeClient.connect()
        stack.push_async_callback(kube.close)
        # Each call sets its own time limit, and no pod may use up the connections that others need.
        pods = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        controller = Controller(settings, kube, await stack.enter_async_context(pods))

        runner = web.AppRunner(_application(), access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, settings.host, names.PRIVATE_PORT).start()

        async with asyncio.TaskGroup() as tasks:
            working = tasks.create_task(controller.run())
            stopping = tasks.create_task(_watch(settings, controller))
            stopping.add_done_callback(lambda _: working.cancel())


def _application() -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    application = web.Application()
    application.add_routes([web.get("/healthz", health), web.get("/metrics", make_aiohttp_handler())])
    return application


async def _watch(settings: Settings, controller: Controller) -> None:
    """Runs kopf with `on.event` handlers only. Its other handlers add annotations or finalizers."""
    # kopf discovers resources once, so the CRDs must exist first. Watching CRDs would need a ClusterRole.
    await controller.connected.wait()
    options = kopf.OperatorSettings()
    options.posting.enabled = False
    options.scanning.disabled = True
    options.queueing.idle_timeout = 1
    options.watching.chunk_size = 500
    options.watching.connect_timeout = 10
    options.watching.server_timeout = 300
    options.watching.client_timeout = 330
    options.networking.request_timeout = 60
    # Retry for ever: otherwise one deleted namespace would stop the operator for all the others.
    options.networking.error_backoffs = itertools.repeat(2)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in kinds.WATCHED:

        async def handler(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            controller.on_watch_event(param, event["type"], dict(event["object"]))

        kopf.on.event(kind.api_version, kind.plural, param=kind, id=kind.plural, registry=registry)(handler)
        if kind.selector:
            options.watching.label_selectors[kind.api_version, kind.plural] = kind.selector

    await kopf.operator(
        registry=registry,
        settings=options,
        standalone=True,
        clusterwide=not settings.namespaces,
        namespaces=settings.namespaces,
    )
