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
"""The deepest JSON that it stores. One object that could not be parsed would end a list of all of them."""


async def run(settings: Settings) -> None:
    """Until SIGTERM. If either half fails the process ends, and Kubernetes starts it again."""
    sys.setrecursionlimit(sys.getrecursionlimit() + _API_SERVER_DEPTH)
    # Most objects are the libraries' and the cache's, which collections would walk again and again.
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
    """Event handlers alone: kopf's other kinds store state, or put a finalizer, on each object."""
    # kopf looks for the kinds once. It may not watch CRDs, which would take a cluster-wide right.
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
    # Giving up would end the operator, for every namespace, because one of them is gone.
    options.networking.error_backoffs = itertools.repeat(2)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in kinds.WATCHED:

        async def handler(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            controller.observe(param, event["type"], dict(event["object"]))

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
