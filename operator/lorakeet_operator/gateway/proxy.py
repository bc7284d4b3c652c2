"""One request, from the client to a pod and back: holding, retrying and streaming."""

import asyncio
import time
from contextlib import suppress

import aiohttp
from aiohttp import web
from yarl import URL

from lorakeet.common.routing import Demand
from lorakeet_operator.gateway.affinity import affinity
from lorakeet_operator.gateway.bodies import Bodies, Body
from lorakeet_operator.gateway.messages import RefusedError, end_to_end, is_admin, needs_a_model
from lorakeet_operator.gateway.metrics import Metrics
from lorakeet_operator.gateway.pod_pool import PodPool
from lorakeet_operator.gateway.routing import Pod, choose

MAX_ATTEMPTS = 4
"""That reached a pod. A request that kills pods must not be shown to them all."""

_BROKEN = (aiohttp.ClientError, TimeoutError)


class Proxy:
    def __init__(self, pool: PodPool, metrics: Metrics, hold_seconds: float, max_held: int) -> None:
        self._pool, self._metrics = pool, metrics
        self._hold_seconds, self._max_held = hold_seconds, max_held
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(sock_connect=2),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        self.draining = False
        self._bodies = Bodies()
        self._held = self._active = 0
        self._active_at = time.monotonic()

    def server(self) -> web.Server:
        """Cancels a request whose client leaves. That closes the pod's connection, which ends the work."""
        return web.Server(self._handle, handler_cancellation=True, auto_decompress=False, access_log=None)

    async def close(self) -> None:
        await self._session.close()

    def demand(self) -> Demand:
        return Demand(
            held=self._held,
            in_flight=sum(pod.in_flight for pod in self._pool.pods.values()),
            idle_seconds=0 if self._active else time.monotonic() - self._active_at,
            pods=[pod.url for pod in self._pool.usable()],
        )

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        status, arrived = 499, time.monotonic()
        counted = needs_a_model(request.path)
        self._active += counted
        try:
            try:
                if is_admin(request.rel_url.raw_path) or not request.path.startswith("/"):
                    raise RefusedError(404, "not_found", "the gateway does not forward this route")
                async with self._bodies.read(request) as body:
                    response = await self._deliver(request, body, arrived)
            except RefusedError as refusal:
                response = refusal.response()
            status = response.status
            if not response.prepared:
                self._begin(response, arrived)
            return response
        finally:
            self._metrics.requests.labels(status).inc()
            if counted:
                self._active -= 1
                self._active_at = time.monotonic()

    async def _deliver(self, request: web.BaseRequest, body: Body, arrived: float) -> web.StreamResponse:
        wanted = affinity(body.data)
        declined: dict[Pod, web.StreamResponse] = {}
        hung_up: set[Pod] = set()
        attempts, cause = 0, None
        while attempts < MAX_ATTEMPTS:
            if not (declined or self._pool.usable()):
                await self._hold(request, arrived)
            pods = [pod for pod in self._pool.usable() if pod not in declined]
            if not pods:
                break
            if cause:
                self._metrics.retries.labels(cause).inc()
            pod, match = choose([pod for pod in pods if pod not in hung_up] or pods, wanted)
            pod.remember(wanted)
            if wanted.model:
                self._metrics.routes.labels(match).inc()
            try:
                response = await self._attempt(request, body, pod, arrived)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                pod.ready, cause = False, "connection"  # until its next probe
                continue
            except _BROKEN:
                # The request may be the cause, so the pod stays open to others.
                hung_up.add(pod)
                attempts, cause = attempts + 1, "connection"
                continue
            if response.prepared or not self._worth_retrying(response.status, pod):
                return response
            attempts, cause = attempts + 1, "status"
            # A pod that is draining says nothing of the request, which may then wait for the next pod.
            if response.status == 503:
                await self._pool.probe(pod)
            if pod.ready:
                declined[pod] = response
        if declined:
            return declined.popitem()[1]
        raise RefusedError(502, "no_answer", f"server pods failed {attempts} times to answer. See their logs")

    def _worth_retrying(self, status: int, pod: Pod) -> bool:
        if status == 404:
            return any(other.catalog_number > pod.catalog_number for other in self._pool.usable())
        return status in (429, 502, 503)

    async def _hold(self, request: web.BaseRequest, arrived: float) -> None:
        no_pod = RefusedError(
            503, "no_ready_pod", "no server pod is ready. See the InferenceDeployment's conditions"
        )
        if not needs_a_model(request.path):
            raise no_pod
        if self._held >= self._max_held:
            raise RefusedError(
                429, "gateway_full", f"{self._held} requests already wait for a server pod to start"
            )
        self._held += 1
        try:
            with self._metrics.hold.time():
                async with asyncio.timeout(arrived + self._hold_seconds - time.monotonic()):
                    await self._pool.wait_for_a_pod()
        except TimeoutError:
            raise no_pod from None
        finally:
            self._held -= 1

    async def _attempt(
        self, request: web.BaseRequest, body: Body, pod: Pod, arrived: float
    ) -> web.StreamResponse:
        """Raises only while the client has been sent nothing. A stream comes back already sent."""
        stream = None
        try:
            async with (
                self._pool.proxying_to(pod),
                self._session.request(
                    request.method,
                    URL(pod.url + request.rel_url.raw_path_qs, encoded=True),
                    headers=end_to_end(request.headers),
                    data=body.data or None,
                    allow_redirects=False,
                ) as answer,
            ):
                headers = end_to_end(answer.headers)
                if answer.content_type != "text/event-stream":
                    return web.Response(status=answer.status, headers=headers, body=await answer.read())
                # The headers wait for the first event: until then another pod can still take over.
                chunk = await answer.content.readany()
                body.drop()
                stream = web.StreamResponse(status=answer.status, headers=headers)
                self._begin(stream, arrived)
                await stream.prepare(request)
                while chunk:
                    await stream.write(chunk)
                    chunk = await answer.content.readany()
        except (*_BROKEN, ConnectionError):
            if stream is None:
                raise
            await _cut_short(request, stream)
        return stream

    def _begin(self, response: web.StreamResponse, arrived: float) -> None:
        self._metrics.first_byte.observe(time.monotonic() - arrived)
        if self.draining:
            response.force_close()


async def _cut_short(request: web.BaseRequest, stream: web.StreamResponse) -> None:
    """Says so in an event, and leaves the chunked body unfinished, so that no client takes it for whole."""
    error = RefusedError(502, "stream_cut", "the server pod was lost in the middle of this answer")
    with suppress(ConnectionError):
        await stream.write(f"\n\ndata: {error.body}\n\n".encode())
    if request.transport:
        request.transport.close()
