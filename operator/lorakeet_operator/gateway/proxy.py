"""One request, from the client to a pod and back: holding, retrying and streaming."""

import asyncio
import time
from contextlib import suppress

import aiohttp
from aiohttp import web
from yarl import URL

from lorakeet.common.routing import Demand
from lorakeet_operator.gateway.affinity import affinity
from lorakeet_operator.gateway.bodies import Body, BodyBuffers
from lorakeet_operator.gateway.messages import GatewayError, end_to_end_headers, is_admin, is_inference_path
from lorakeet_operator.gateway.metrics import Metrics
from lorakeet_operator.gateway.pod_pool import PodPool
from lorakeet_operator.gateway.routing import Pod, choose

MAX_ATTEMPTS = 4
"""That reached a pod. A request that kills pods must not be shown to them all."""

_UPSTREAM_ERRORS = (aiohttp.ClientError, TimeoutError)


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
        self._buffers = BodyBuffers()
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
        counted = is_inference_path(request.path)
        self._active += counted
        try:
            try:
                if is_admin(request.rel_url.raw_path) or not request.path.startswith("/"):
                    raise GatewayError(404, "not_found", "the gateway does not forward this route")
                async with self._buffers.read(request) as body:
                    response = await self._forward(request, body, arrived)
            except GatewayError as refusal:
                response = refusal.response()
            status = response.status
            if not response.prepared:
                self._on_first_byte(response, arrived)
            return response
        finally:
            self._metrics.requests.labels(status).inc()
            if counted:
                self._active -= 1
                self._active_at = time.monotonic()

    async def _forward(self, request: web.BaseRequest, body: Body, arrived: float) -> web.StreamResponse:
        request_affinity = affinity(body.data)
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
            pod, match = choose([pod for pod in pods if pod not in hung_up] or pods, request_affinity)
            pod.record_request(request_affinity)
            if request_affinity.model:
                self._metrics.routes.labels(match).inc()
            try:
                response = await self._attempt(request, body, pod, arrived)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                pod.ready, cause = False, "connection"  # until its next probe
                continue
            except _UPSTREAM_ERRORS:
                # The request may be the cause, so the pod stays open to others.
                hung_up.add(pod)
                attempts, cause = attempts + 1, "connection"
                continue
            if response.prepared or not self._is_retryable_status(response.status, pod):
                return response
            attempts, cause = attempts + 1, "status"
            # A pod that is draining says nothing of the request, which may then wait for the next pod.
            if response.status == 503:
                await self._pool.probe(pod)
            if pod.ready:
                declined[pod] = response
        if declined:
            return declined.popitem()[1]
        raise GatewayError(502, "no_answer", f"server pods failed {attempts} times to answer. See their logs")

    def _is_retryable_status(self, status: int, pod: Pod) -> bool:
        if status == 404:
            return any(other.catalog_number > pod.catalog_number for other in self._pool.usable())
        return status in (429, 502, 503)

    async def _hold(self, request: web.BaseRequest, arrived: float) -> None:
        no_pod = GatewayError(
            503, "no_ready_pod", "no server pod is ready. See the InferenceDeployment's conditions"
        )
        if not is_inference_path(request.path):
            raise no_pod
        if self._held >= self._max_held:
            raise GatewayError(
                429, "gateway_full", f"{self._held} requests already wait for a server pod to start"
            )
        self._held += 1
        try:
            with self._metrics.hold.time():
                async with asyncio.timeout(arrived + self._hold_seconds - time.monotonic()):
                    await self._pool.wait_for_ready_pod()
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
                    headers=end_to_end_headers(request.headers),
                    data=body.data or None,
                    allow_redirects=False,
                ) as upstream,
            ):
                headers = end_to_end_headers(upstream.headers)
                if upstream.content_type != "text/event-stream":
                    return web.Response(status=upstream.status, headers=headers, body=await upstream.read())
                # The headers wait for the first event: until then another pod can still take over.
                chunk = await upstream.content.readany()
                body.drop()
                stream = web.StreamResponse(status=upstream.status, headers=headers)
                self._on_first_byte(stream, arrived)
                await stream.prepare(request)
                while chunk:
                    await stream.write(chunk)
                    chunk = await upstream.content.readany()
        except (*_UPSTREAM_ERRORS, ConnectionError):
            if stream is None:
                raise
            await _abort_stream(request, stream)
        return stream

    def _on_first_byte(self, response: web.StreamResponse, arrived: float) -> None:
        self._metrics.first_byte.observe(time.monotonic() - arrived)
        if self.draining:
            response.force_close()


async def _abort_stream(request: web.BaseRequest, stream: web.StreamResponse) -> None:
    """Says so in an event, and leaves the chunked body unfinished, so that no client takes it for whole."""
    error = GatewayError(502, "stream_cut", "the server pod was lost in the middle of this answer")
    with suppress(ConnectionError):
        await stream.write(f"\n\ndata: {error.body}\n\n".encode())
    if request.transport:
        request.transport.close()
