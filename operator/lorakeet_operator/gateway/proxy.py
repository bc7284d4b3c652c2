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
from lorakeet_operator.gateway.messages import (
    GatewayError,
    end_to_end_headers,
    is_admin,
    is_inference_path,
    unavailable_cause,
)
from lorakeet_operator.gateway.metrics import Metrics
from lorakeet_operator.gateway.pod_pool import PodPool
from lorakeet_operator.gateway.retries import RetryState
from lorakeet_operator.gateway.routing import Pod, choose

MAX_BUFFERED_RESPONSE_BYTES = 256 << 10
"""A response up to this size is read whole, so that it can be retried if cut off. Others are streamed."""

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
        retries, cause = RetryState(), None
        while not retries.exhausted:
            if retries.may_be_held and not self._pool.usable():
                await self._hold(request, arrived)
            pods = retries.candidates(self._pool.usable())
            if not pods:
                break
            if cause:
                self._metrics.retries.labels(cause).inc()
            pod, match = choose(pods, request_affinity)
            pod.record_request(request_affinity)
            if request_affinity.model:
                self._metrics.routes.labels(match).inc()
            sent_at = time.monotonic()
            try:
                response = await self._attempt(request, body, pod, arrived)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                pod.ready, cause = False, "connection"  # until its next probe
                continue
            except _UPSTREAM_ERRORS:
                cause = "connection"
                await self._on_lost(retries, pod, sent_at, engine_failed=False)
                continue
            if response.prepared or not self._is_retryable_status(response.status, pod):
                return response
            cause = "status"
            await self._on_retryable_status(retries, pod, response, sent_at)
        return retries.final_response()

    async def _on_lost(self, retries: RetryState, pod: Pod, sent_at: float, *, engine_failed: bool) -> None:
        """Finds out whether the pod died while it had the request, or was stopping or down anyway."""
        if pod.ready:
            await self._pool.probe(pod)
        was_down = pod.failing_since is not None and pod.failing_since < sent_at
        # A server whose engine has failed drains too, so draining excuses only a closed connection.
        was_stopping = self._pool.is_terminating(pod) or (pod.draining and not engine_failed)
        if not pod.ready and (was_down or was_stopping):
            retries.record_unavailable()
        else:
            retries.record_lost(pod, pod_died=not pod.ready)

    async def _on_retryable_status(
        self, retries: RetryState, pod: Pod, response: web.StreamResponse, sent_at: float
    ) -> None:
        if response.status not in (502, 503):
            retries.record_declined(pod, response)
            return
        cause = unavailable_cause(response)
        pod.draining |= cause == "declined"  # undone by the probe, if the pod is in fact ready
        await self._pool.probe(pod)
        if pod.ready:
            retries.record_declined(pod, response)
        elif cause == "engine_failed" or (cause == "sidecar" and pod.failing_since is not None):
            await self._on_lost(retries, pod, sent_at, engine_failed=cause == "engine_failed")
        else:
            retries.record_unavailable()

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
                is_event_stream = upstream.content_type == "text/event-stream"
                # The headers are held back until there is data to send: until then, a retry is possible.
                chunk = await (upstream.content.readany() if is_event_stream else _read_start(upstream))
                if not is_event_stream and upstream.content.at_eof():
                    return web.Response(status=upstream.status, headers=headers, body=chunk)
                body.drop()
                stream = web.StreamResponse(status=upstream.status, headers=headers)
                stream.content_length = upstream.content_length
                if request.version < aiohttp.HttpVersion11:
                    stream.force_close()  # HTTP/1.0 has no chunks, so closing marks the end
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


async def _read_start(upstream: aiohttp.ClientResponse) -> bytes:
    """The whole body, or a little over MAX_BUFFERED_RESPONSE_BYTES of it."""
    data = bytearray()
    while len(data) <= MAX_BUFFERED_RESPONSE_BYTES and (chunk := await upstream.content.readany()):
        data += chunk
    return bytes(data)


async def _abort_stream(request: web.BaseRequest, stream: web.StreamResponse) -> None:
    """Closes the connection with the body unfinished, so that no client mistakes it for a whole one."""
    if stream.content_type == "text/event-stream":
        error = GatewayError(502, "stream_cut", "the server pod was lost in the middle of this answer")
        with suppress(ConnectionError):
            await stream.write(f"\n\ndata: {error.body}\n\n".encode())
    if request.transport:
        request.transport.close()
