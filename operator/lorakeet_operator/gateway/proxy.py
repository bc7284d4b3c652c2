"""One request, from the client to a pod and back: holding, retrying and streaming."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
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
    is_tenant_limit,
    unavailable_cause,
)
from lorakeet_operator.gateway.metrics import Metrics
from lorakeet_operator.gateway.pod_pool import PodPool
from lorakeet_operator.gateway.records import Record, Recorder
from lorakeet_operator.gateway.retries import RetryState
from lorakeet_operator.gateway.routing import Pod, choose

MAX_BUFFERED_RESPONSE_BYTES = 256 << 10
"""A response up to this size is read whole, so that it can be retried if cut off. Others are streamed."""

_UPSTREAM_ERRORS = (aiohttp.ClientError, TimeoutError)


class Proxy:
    def __init__(
        self,
        pool: PodPool,
        metrics: Metrics,
        hold_seconds: float,
        max_held: int,
        recorder: Recorder | None = None,
    ) -> None:
        self._recorder = recorder or Recorder()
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
        self._key_owners: Mapping[str, str] | None = None
        self._held = Counter[str]()
        """By tenant."""
        self._active: set[Record] = set()
        self._active_at = time.monotonic()

    def server(self) -> web.Server:
        """Cancels a request whose client leaves. That closes the pod's connection, which ends the work."""
        return web.Server(self._handle, handler_cancellation=True, auto_decompress=False, access_log=None)

    async def close(self) -> None:
        await self._session.close()

    def set_key_owners(self, key_owners: Mapping[str, str] | None) -> None:
        """Also judges the requests that are held already, before the operator is told of them."""
        if key_owners != self._key_owners:
            self._key_owners = key_owners
            for record in self._active:
                record.identify(key_owners)
            self._pool.wake_waiters()

    def demand(self) -> Demand:
        """A request with an unknown key neither starts a pod nor keeps one."""
        active = [record for record in self._active if not record.is_stranger]
        return Demand(
            held=sum(record.is_held for record in active),
            in_flight=sum(pod.in_flight for pod in self._pool.pods.values()),
            idle_seconds=0 if active else time.monotonic() - self._active_at,
            pods=[pod.url for pod in self._pool.usable()],
        )

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        record = Record(request, self._key_owners)
        if is_inference_path(request.path):
            self._active.add(record)
        try:
            with self._recorder.span(record, "request"):
                response = await self._respond(record)
                record.status = response.status
            if not response.prepared:
                self._on_first_byte(response, record)
            return response
        finally:
            self._metrics.requests.labels(record.status).inc()
            self._recorder.log(record)
            # A pod may know a key that the operator does not, from its own flags.
            if record in self._active and (not record.is_stranger or record.status == 200):
                self._active_at = time.monotonic()
            self._active.discard(record)

    async def _respond(self, record: Record) -> web.StreamResponse:
        request = record.request
        try:
            if is_admin(request.rel_url.raw_path) or not request.path.startswith("/"):
                route = f"{request.method} {request.rel_url.raw_path[:256]}"
                raise GatewayError(404, "not_found", f"the gateway does not forward {route}")
            async with self._buffers.read(request) as body:
                return await self._forward(record, body)
        except GatewayError as refusal:
            return refusal.response(request.path)

    async def _forward(self, record: Record, body: Body) -> web.StreamResponse:
        scope = "".join(record.digests) if self._only_pods_know_tenants() else record.tenant
        request_affinity = affinity(body.data, scope)
        retries, cause = RetryState(), None
        while not retries.exhausted:
            if retries.may_be_held and not self._usable(record):
                await self._hold(record)
            pods = retries.candidates(self._usable(record))
            if not pods:
                break
            if cause:
                self._metrics.retries.labels(cause).inc()
            pod, match = choose(pods, request_affinity)
            if not record.is_stranger:
                pod.record_request(request_affinity)
            if request_affinity.model:
                self._metrics.routes.labels(match).inc()
            sent_at, record.pod = time.monotonic(), pod.url
            record.attempts += 1
            try:
                with self._recorder.span(record, "forward"):
                    response = await self._attempt(record, body, pod)
            except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
                pod.ready, cause = False, "connection"  # until its next probe
                continue
            except _UPSTREAM_ERRORS:
                cause = "connection"
                await self._on_lost(retries, pod, sent_at, engine_failed=False)
                continue
            if response.prepared or not self._is_retryable(response, pod):
                return response
            cause = "status"
            await self._on_retryable_status(retries, pod, response, sent_at)
        return retries.final_response(record.request.path)

    def _only_pods_know_tenants(self) -> bool:
        """As with a tenants file, or before the operator's first call. Each key then counts as a tenant."""
        return self._key_owners is None and any(pod.has_tenants for pod in self._pool.pods.values())

    def _usable(self, record: Record) -> list[Pod]:
        return self._pool.usable(record.is_restricted or self._only_pods_know_tenants())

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

    def _is_retryable(self, response: web.StreamResponse, pod: Pod) -> bool:
        if response.status == 404 or (response.status == 401 and self._key_owners is not None):
            known = pod.catalog_number, pod.has_tenants
            return any((other.catalog_number, other.has_tenants) > known for other in self._pool.usable())
        return response.status in (502, 503) or (response.status == 429 and not is_tenant_limit(response))

    async def _hold(self, record: Record) -> None:
        """Returns when a pod can take the request."""
        _check_key(record)
        if not is_inference_path(record.request.path):
            raise self._no_pod()
        if self._held.total() >= self._max_held and not self._is_within_share(record.tenant):
            message = f"{self._max_held} requests already wait for a server pod to start"
            raise GatewayError(429, "gateway_full", message)
        tenant, started, record.is_held = record.tenant, time.monotonic(), True
        self._held[tenant] += 1
        try:
            with self._metrics.hold.time(), self._recorder.span(record, "hold"):
                async with asyncio.timeout(record.arrived_at + self._hold_seconds - started):
                    while not self._usable(record):
                        _check_key(record)
                        await self._pool.wait_for_change()
        except TimeoutError:
            raise self._no_pod() from None
        finally:
            self._held[tenant] -= 1
            record.is_held = False
            record.held_seconds += time.monotonic() - started

    def _is_within_share(self, tenant: str) -> bool:
        """A tenant may always hold its even share, so that another's burst does not shut it out."""
        owners = set((self._key_owners or {}).values())
        return bool(owners) and self._held[tenant] < self._max_held / len(owners)

    def _no_pod(self) -> GatewayError:
        cause = "knows of tenants yet" if self._pool.usable() else "is ready"
        return GatewayError(
            503, "no_ready_pod", f"no server pod {cause}. See the InferenceDeployment's conditions"
        )

    async def _attempt(self, record: Record, body: Body, pod: Pod) -> web.StreamResponse:
        """Raises only while the client has been sent nothing. A stream comes back already sent."""
        request = record.request
        stream = None
        try:
            async with (
                self._pool.proxying_to(pod),
                self._session.request(
                    request.method,
                    URL(pod.url + request.rel_url.raw_path_qs, encoded=True),
                    headers=record.upstream_headers(),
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
                self._on_first_byte(stream, record)
                await stream.prepare(request)
                while chunk:
                    await stream.write(chunk)
                    chunk = await upstream.content.readany()
        except (*_UPSTREAM_ERRORS, ConnectionError):
            if stream is None:
                raise
            await _abort_stream(request, stream)
        return stream

    def _on_first_byte(self, response: web.StreamResponse, record: Record) -> None:
        self._metrics.first_byte.observe(time.monotonic() - record.arrived_at)
        response.headers["X-Request-Id"] = record.request_id
        if self.draining:
            response.force_close()


def _check_key(record: Record) -> None:
    """While there is a pod, the pod judges the key. With none, an unknown key must not start one."""
    if record.is_stranger:
        message = "give a valid API key, in the header `Authorization: Bearer KEY`"
        raise GatewayError(401, "invalid_api_key", message)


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
            await stream.write(error.event(request.path))
    if request.transport:
        request.transport.close()
