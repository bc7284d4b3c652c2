"""Finds the server pods, and keeps asking each how it is.

The operator's list is the fast path. The gateway also asks the servers' Service, where whichever pod
answers gives its own address, so it follows replaced pods with the operator down and no right to the API.
"""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Collection, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
from pydantic import ValidationError

from lorakeet.common.admin_token import AdminToken
from lorakeet.common.routing import Occupancy
from lorakeet_operator.gateway.routing import Pod

logger = logging.getLogger(__name__)

_FIRST_SAMPLES = 8
_MISSES_TO_GIVE_UP = 3
_NO_ANSWER = (aiohttp.ClientError, TimeoutError, ValidationError)


class PodPool:
    def __init__(
        self, service: str, token: AdminToken, every_seconds: float = 0.25, timeout_seconds: float = 4.0
    ) -> None:
        self.pods: dict[str, Pod] = {}
        self._service, self._token, self._every_seconds = service, token, every_seconds
        timeout = aiohttp.ClientTimeout(total=timeout_seconds)
        self._probes = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        # A Service picks a pod for each connection, not for each request.
        self._samples = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True), timeout=timeout
        )
        self._listed: set[str] = set()
        self._retired: set[str] = set()
        self._relays: dict[str, set[asyncio.Timeout]] = {}
        self._tasks: set[asyncio.Task[object]] = set()
        self._news = asyncio.Event()
        self._refused = False

    async def start(self) -> None:
        await asyncio.gather(*(self._sample() for _ in range(_FIRST_SAMPLES)))
        self._spawn(self._keep_sampling())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._probes.close()
        await self._samples.close()

    def usable(self) -> list[Pod]:
        """A pod that is being deleted is used only while no other is ready."""
        ready = [pod for pod in self.pods.values() if pod.ready]
        return [pod for pod in ready if pod.url not in self._retired] or ready

    async def wait_for_a_pod(self) -> None:
        while not self.usable():
            self._news.clear()
            await self._news.wait()

    async def relist(self, urls: Collection[str]) -> None:
        """Takes the operator's list, and briefly waits to hear from those on it that are not ready."""
        self._retired = (self._retired | self._listed).intersection(self.pods).difference(urls)
        self._listed = set(urls)
        probes = [self._spawn(self.probe(pod)) for pod in map(self._pod, urls) if not pod.ready]
        if probes:
            await asyncio.wait(probes, timeout=self._every_seconds)

    @asynccontextmanager
    async def proxying_to(self, pod: Pod) -> AsyncIterator[None]:
        """Counts a request against the pod. Raises TimeoutError if the pod falls silent meanwhile."""
        relays = self._relays[pod.url]
        async with asyncio.timeout(None) as limit:
            pod.in_flight += 1
            relays.add(limit)
            try:
                yield
            finally:
                pod.in_flight -= 1
                relays.discard(limit)

    async def probe(self, pod: Pod) -> Exception | None:
        """Returns why the pod gave no answer."""
        own, failure = pod.in_flight, None
        try:
            occupancy = await self._ask(self._probes, pod.url)
        except _NO_ANSWER as error:
            occupancy, failure = Occupancy(url=pod.url, ready=False), error
        if occupancy.ready != pod.ready:
            logger.info("%s is %s", pod.url, "ready" if occupancy.ready else "no longer ready")
            self._news.set()
        pod.observe(occupancy, max(own, pod.in_flight))
        return failure

    def _pod(self, url: str) -> Pod:
        if url not in self.pods:
            self.pods[url], self._relays[url] = Pod(url), set()
            self._spawn(self._watch(self.pods[url]))
        return self.pods[url]

    async def _watch(self, pod: Pod) -> None:
        misses = 0
        while misses < _MISSES_TO_GIVE_UP or pod.in_flight or pod.url in self._listed:
            await asyncio.sleep(self._every_seconds)
            failure = await self.probe(pod)
            misses = misses + 1 if failure else 0
            # A pod that refuses connections may be finishing its requests. One that is silent is not.
            if misses >= _MISSES_TO_GIVE_UP and _is_silence(failure):
                for limit in self._relays[pod.url]:
                    if not limit.expired():
                        limit.reschedule(0)
        del self.pods[pod.url], self._relays[pod.url]
        self._retired.discard(pod.url)

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(self._every_seconds)
            await self._sample()

    async def _sample(self) -> None:
        try:
            url = (await self._ask(self._samples, self._service)).url
        except _NO_ANSWER as error:
            # No answer is what zero pods give. A refusal is a mistake that would otherwise look the same.
            if isinstance(error, aiohttp.ClientResponseError) and not self._refused:
                self._refused = True
                logger.warning(
                    "%s answers with HTTP %d. Do the gateway and the servers have the same admin token?",
                    self._service,
                    error.status,
                )
            return
        self._refused = False
        if url not in self.pods:
            await self.probe(self._pod(url))

    async def _ask(self, session: aiohttp.ClientSession, url: str) -> Occupancy:
        async with session.get(
            f"{url}/admin/occupancy", headers=self._token.headers(), raise_for_status=True
        ) as answer:
            return Occupancy.model_validate_json(await answer.read())

    def _spawn(self, job: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _is_silence(failure: Exception | None) -> bool:
    return isinstance(failure, TimeoutError) or getattr(failure, "errno", None) == errno.EHOSTUNREACH
