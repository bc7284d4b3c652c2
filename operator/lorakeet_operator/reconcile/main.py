"""The operator's process: the election, kopf's watches, the controller, the probes and `/metrics`."""

import asyncio
import contextlib
import gc
import itertools
import signal
import sys
from typing import Any

import aiohttp
import kopf
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from lorakeet.common.errors import LorakeetError
from lorakeet_operator import kinds
from lorakeet_operator.reconcile.controller import Controller
from lorakeet_operator.reconcile.kube import KubeClient
from lorakeet_operator.reconcile.leadership import Leadership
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
        kube = await KubeClient.connect(settings)
        stack.push_async_callback(kube.close)
        # Each call sets its own time limit, and no pod may use up the connections that others need.
        pods = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())
        controller = Controller(settings, kube, await stack.enter_async_context(pods))

        runner = web.AppRunner(_application(controller, kube.leadership), access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host = settings.any_address if settings.host == "0.0.0.0" else settings.host
        await web.TCPSite(runner, host, names.PRIVATE_PORT).start()

        stop = asyncio.Event()
        # kopf takes these over once it runs. A replica that stands by must end on them too.
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)

        async def lead() -> None:
            await kube.leadership.held()
            await controller.run()

        try:
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(_watch(settings, controller))
                working = [watching, *map(tasks.create_task, (kube.leadership.keep(), lead()))]
                watching.add_done_callback(lambda _: stop.set())
                await stop.wait()
                for task in working:
                    task.cancel()
        except* LorakeetError as lost:
            raise lost.exceptions[0] from None
        await kube.leadership.release()


def _application(controller: Controller, leadership: Leadership) -> web.Application:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def health(_: web.Request) -> web.Response:
        problem = None if leadership.is_standing_by else controller.problem
        return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)

    application = web.Application()
    application.add_routes(
        [web.get("/livez", alive), web.get("/healthz", health), web.get("/metrics", make_aiohttp_handler())]
    )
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
