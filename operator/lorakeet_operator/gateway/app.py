"""The gateway's process: the public port, the private port, and graceful shutdown."""

import asyncio
import logging
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError

from lorakeet.common import tracing
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.errors import LorakeetError
from lorakeet.common.routing import Pods
from lorakeet_operator.gateway.messages import GatewayError
from lorakeet_operator.gateway.metrics import Metrics
from lorakeet_operator.gateway.pod_pool import PodPool
from lorakeet_operator.gateway.proxy import Proxy
from lorakeet_operator.gateway.records import Recorder

logger = logging.getLogger(__name__)

SHUTDOWN_DELAY_SECONDS = 2.0
"""How long to keep accepting after SIGTERM, while the pod's removal from Services propagates."""
_MAX_ADMIN_BYTES = 16 << 20


@dataclass(frozen=True)
class Settings:
    servers: str
    admin_token_file: Path
    host: str
    port: int
    private_port: int
    hold_seconds: float
    max_held: int
    drain_seconds: float
    access_log: bool
    otlp_traces_endpoint: str


async def serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    token, metrics = AdminToken(settings.admin_token_file), Metrics()
    pool = PodPool(settings.servers, token)
    endpoint = settings.otlp_traces_endpoint
    provider = tracing.tracer_provider(endpoint, "lorakeet-gateway") if endpoint else None
    recorder = Recorder(settings.access_log, provider.get_tracer("lorakeet") if provider else None)
    proxy = Proxy(pool, metrics, settings.hold_seconds, settings.max_held, recorder)
    public = web.ServerRunner(
        proxy.server(),
        shutdown_timeout=settings.drain_seconds / 2,  # aiohttp waits this long twice
    )
    private = web.AppRunner(_private_app(pool, proxy, metrics, token), access_log=None, shutdown_timeout=1)
    async with AsyncExitStack() as stack:
        if provider:
            stack.callback(provider.shutdown)
        # Closed in reverse order: the private port stays open during the drain, to report held requests.
        for close in (pool.close, proxy.close, private.cleanup, public.cleanup):
            stack.push_async_callback(close)
        await pool.start()
        await _listen(public, settings.host, settings.port)
        await _listen(private, settings.host, settings.private_port)
        ports = public.addresses[0][1], private.addresses[0][1]
        logger.info("Listening on %s, port %d; the private port is %d", settings.host, *ports)
        await stop.wait()
        proxy.draining = True
        await asyncio.sleep(SHUTDOWN_DELAY_SECONDS)
        logger.info("No longer listening; %d requests are finishing", proxy.demand().in_flight)


async def _listen(runner: web.ServerRunner | web.AppRunner, host: str, port: int) -> None:
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=2048).start()
    except (OSError, OverflowError) as error:
        raise LorakeetError(f"cannot listen on {host}:{port}: {error}") from None


def _private_app(pool: PodPool, proxy: Proxy, metrics: Metrics, token: AdminToken) -> web.Application:
    routes = web.RouteTableDef()

    @routes.get("/healthz")
    async def alive(request: web.Request) -> web.Response:
        return web.Response()

    @routes.get("/ready")
    async def ready(request: web.Request) -> web.Response:
        return web.Response(status=503 if proxy.draining else 200)

    @routes.get("/metrics")
    async def scrape(request: web.Request) -> web.Response:
        demand, ready = proxy.demand(), sum(pod.ready for pod in pool.pods.values())
        metrics.held.set(demand.held)
        metrics.in_flight.set(demand.in_flight)
        metrics.pods.labels("ready").set(ready)
        metrics.pods.labels("unready").set(len(pool.pods) - ready)
        return web.Response(
            body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    @routes.put("/admin/pods")
    async def pods(request: web.Request) -> web.Response:
        if not token.accepts(request.headers.get("Authorization", "")):
            return GatewayError(401, "invalid_token", "this route needs the admin token").response()
        try:
            given = Pods.model_validate_json(await request.read())
        except ValidationError:
            return GatewayError(400, "invalid_body", 'send {"urls": [...]}').response()
        proxy.set_key_owners(given.key_owners)
        await pool.set_endpoints(given.urls)
        return web.json_response(text=proxy.demand().model_dump_json())

    app = web.Application(client_max_size=_MAX_ADMIN_BYTES)
    app.add_routes(routes)
    return app
