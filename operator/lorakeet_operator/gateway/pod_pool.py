"""Discovers the server pods, and probes each for its readiness, load and adapters.

The operator pushes the list of pods. The gateway also calls the servers' Service, where whichever pod answers
gives its own address. So it follows replaced pods while the operator is down, with no access to the
Kubernetes API.
"""

import asyncio
import errno
import logging
import random
import time
from collections.abc import AsyncIterator, Collection, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from pydantic import ValidationError

from lorakeet.common.admin_token import AdminToken
from lorakeet.common.routing import ADDRESS_ONLY, PEER_HEADER, Occupancy
from lorakeet_operator.gateway.routing import Pod

logger = logging.getLogger(__name__)

_INITIAL_DISCOVERIES = 8
_FAILURE_THRESHOLD = 3
_PROBE_ERRORS = (aiohttp.ClientError, TimeoutError, ValidationError)


class PodPool:
    def __init__(
        self, service: str, token: AdminToken, period_seconds: float = 0.25, timeout_seconds: float = 4.0
    ) -> None:
        self.pods: dict[str, Pod] = {}
        self._service, self._token, self._period_seconds = service, token, period_seconds
        timeout = aiohttp.ClientTimeout(total=timeout_seconds)
        self._probe_session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        # A Service picks a pod for each connection, not for each request.
        self._discovery_session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True), timeout=timeout
        )
        self._listed: set[str] = set()
        self._terminating: set[str] = set()
        self._deadlines: dict[str, set[asyncio.Timeout]] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._readiness_changed = asyncio.Event()
        self._warned_of_refusal = False

    async def start(self) -> None:
        await asyncio.gather(*(self._discover() for _ in range(_INITIAL_DISCOVERIES)))
        self._spawn(self._discovery_loop())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._probe_session.close()
        await self._discovery_session.close()

    def usable(self, restricted: bool = False) -> list[Pod]:
        """A pod that is being deleted is used only while no other is ready.

        A `restricted` request needs a pod that tells tenants apart.
        """
        ready = [pod for pod in self.pods.values() if pod.ready and (pod.has_tenants or not restricted)]
        return [pod for pod in ready if pod.url not in self._terminating] or ready

    def is_terminating(self, pod: Pod) -> bool:
        """The operator has dropped it from its list, so it is expected to stop."""
        return pod.url in self._terminating

    async def wait_for_change(self) -> None:
        """Returns when `usable` may have changed, or at `wake_waiters`."""
        await self._readiness_changed.wait()

    def wake_waiters(self) -> None:
        self._readiness_changed.set()
        self._readiness_changed.clear()

    async def set_endpoints(self, urls: Collection[str]) -> None:
        """Takes the operator's list of pods, and probes at once those that are not known to be ready."""
        self._terminating = (self._terminating | self._listed).intersection(self.pods).difference(urls)
        self._listed = set(urls)
        probes = [self._spawn(self.probe(pod)) for pod in map(self._pod, urls) if not pod.ready]
        if probes:
            await asyncio.wait(probes, timeout=self._period_seconds)

    @asynccontextmanager
    async def proxying_to(self, pod: Pod) -> AsyncIterator[None]:
        """Counts a request as in flight on the pod. Raises TimeoutError if the pod stops answering probes."""
        deadlines = self._deadlines[pod.url]
        async with asyncio.timeout(None) as deadline:
            pod.in_flight += 1
            deadlines.add(deadline)
            try:
                yield
            finally:
                pod.in_flight -= 1
                deadlines.discard(deadline)

    async def probe(self, pod: Pod) -> Exception | None:
        """Updates our view of the pod. Returns the error if the probe failed."""
        own, failure, started = pod.in_flight, None, time.monotonic()
        try:
            occupancy = await self._get_occupancy(self._probe_session, pod.url)
        except _PROBE_ERRORS as error:
            occupancy, failure = Occupancy(url=pod.url, ready=False), error
        pod.failing_since = (pod.failing_since or started) if failure else None
        if occupancy.ready != pod.ready:
            logger.info("%s is %s", pod.url, "ready" if occupancy.ready else "no longer ready")
        if (occupancy.ready, occupancy.has_tenants) != (pod.ready, pod.has_tenants):
            self.wake_waiters()
        pod.observe(occupancy, max(own, pod.in_flight))
        return failure

    def _pod(self, url: str) -> Pod:
        if url not in self.pods:
            self.pods[url], self._deadlines[url] = Pod(url), set()
            self._spawn(self._probe_loop(self.pods[url]))
        return self.pods[url]

    async def _probe_loop(self, pod: Pod) -> None:
        failures = 0
        while failures < _FAILURE_THRESHOLD or pod.in_flight or pod.url in self._listed:
            await asyncio.sleep(self._period_seconds)
            failure = await self.probe(pod)
            failures = failures + 1 if failure else 0
            # A pod that refuses connections may be draining, so its requests go on. One that hangs loses
            # them.
            if failures >= _FAILURE_THRESHOLD and _is_unresponsive(failure):
                for deadline in self._deadlines[pod.url]:
                    if not deadline.expired():
                        deadline.reschedule(0)
        del self.pods[pod.url], self._deadlines[pod.url]
        self._terminating.discard(pod.url)

    async def _discovery_loop(self) -> None:
        while True:
            await asyncio.sleep(self._period_seconds)
            await self._discover()

    async def _discover(self) -> None:
        try:
            url = (await self._get_occupancy(self._discovery_session, self._service, ADDRESS_ONLY)).url
        except _PROBE_ERRORS as error:
            # Connection errors are normal with zero pods. An HTTP error means a misconfiguration, so log it
            # once.
            if isinstance(error, aiohttp.ClientResponseError) and not self._warned_of_refusal:
                self._warned_of_refusal = True
                remedy = "Give the gateway and the servers the same admin token"
                if error.status != 401:
                    remedy = "--servers must name servers that were started with --admin-token-file"
                logger.warning("%s answers with HTTP %d. %s", self._service, error.status, remedy)
            return
        self._warned_of_refusal = False
        if url not in self.pods:
            await self.probe(self._pod(url))

    async def _get_occupancy(self, session: aiohttp.ClientSession, url: str, query: str = "") -> Occupancy:
        headers = self._token.headers()
        if others := [pod.url for pod in self.pods.values() if pod.has_tenants and pod.url != url]:
            headers[PEER_HEADER] = random.choice(others)
        route = f"{url}/admin/occupancy"
        async with session.get(route, params=query, headers=headers, raise_for_status=True) as response:
            return Occupancy.model_validate_json(await response.read())

    def _spawn(self, job: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _is_unresponsive(failure: Exception | None) -> bool:
    return isinstance(failure, TimeoutError) or getattr(failure, "errno", None) == errno.EHOSTUNREACH
