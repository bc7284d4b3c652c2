"""The operator's lines to pods. Each has a task of its own, so a pod that hangs delays no other."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import aiohttp
from pydantic import BaseModel, ValidationError

from lorakeet.common.catalog import Report
from lorakeet.common.routing import Demand, Pods
from lorakeet_operator.plan.pods import Pod, in_memory
from lorakeet_operator.reconcile import metrics

_TIMEOUT_SECONDS = 5
_EAGER_SECONDS = 0.1

Answer = TypeVar("Answer", bound=BaseModel)


class PodError(Exception):
    """A pod gave no usable answer. The message never quotes the exchange, which may hold credentials."""


@dataclass
class PodClient:
    """What all the links of one deployment share."""

    session: aiohttp.ClientSession
    changed: Callable[[], None]
    poll_seconds: float
    token: str = field(default="", repr=False)
    catalog_number: int = 0
    catalog: bytes = field(default=b"", repr=False)
    warm: Mapping[str, set[str]] = field(default_factory=dict)
    """The revisions that each pod should keep in memory."""
    server_urls: list[str] = field(default_factory=list)

    async def call(
        self,
        method: str,
        url: str,
        body: bytes | None,
        answer: type[Answer],
        timeout: float = _TIMEOUT_SECONDS,
    ) -> Answer:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        try:
            async with (
                asyncio.timeout(timeout),
                self.session.request(
                    method, url, data=body, headers=headers, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    raise PodError(f"it answers the operator with HTTP {response.status}")
                return answer.model_validate_json(await response.read())
        except TimeoutError:
            raise PodError(f"it does not answer the operator within {timeout:g} s") from None
        except ValidationError:
            raise PodError("its answer is not of this version of Lorakeet") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise PodError(f"the operator's call to it fails ({type(error).__name__})") from None


class PodPoller(ABC):
    """Calls one pod at once when poked, quickly while its answers change, and slowly at rest."""

    def __init__(self, client: PodClient, pod: Pod, url: str) -> None:
        self.pod = pod
        self.error: str | None = None
        self._pod_client = client
        self._url = url
        self._poll_requested = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def poll_now(self) -> None:
        self._poll_requested.set()

    def close(self) -> None:
        self._task.cancel()

    @abstractmethod
    async def _poll(self) -> object:
        """Returns the part of the answer whose change calls for a pass."""

    async def _run(self) -> None:
        last: object = None
        pause = _EAGER_SECONDS
        while True:
            self._poll_requested.clear()
            try:
                summary, self.error = await self._poll(), None
            except PodError as error:
                summary = self.error = str(error)
                if self.pod.ready:
                    metrics.ERRORS.labels("pod").inc()
            if summary != last:
                last, pause = summary, _EAGER_SECONDS
                self._pod_client.changed()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._poll_requested.wait()
            pause = min(2 * pause, self._pod_client.poll_seconds)


class ServerPoller(PodPoller):
    def __init__(self, client: PodClient, pod: Pod, url: str) -> None:
        super().__init__(client, pod, url)
        self.report: Report | None = None
        self.reported_at = time.time()

    async def _poll(self) -> object:
        client = self._pod_client
        if self.report is None or self.error or not self._behind(self.report):
            self.report = await client.call("GET", f"{self._url}/admin/report", None, Report)
        if self._behind(self.report):
            self.report = await client.call("PUT", f"{self._url}/admin/catalog", client.catalog, Report)
        report, self.reported_at = self.report, time.time()
        # What requests bring into memory changes all the time, and can wait for the next resync.
        warm = in_memory(report) & client.warm.get(self.pod.name, set())
        return report.catalog_number, report.model, report.failed, warm

    def _behind(self, report: Report) -> bool:
        return (report.catalog_number or 0) < self._pod_client.catalog_number


class GatewayPoller(PodPoller):
    demand: Demand | None = None

    async def _poll(self) -> object:
        pods = Pods(urls=self._pod_client.server_urls).model_dump_json().encode()
        self.demand = await self._pod_client.call("PUT", f"{self._url}/admin/pods", pods, Demand)
        return self.demand.held > 0
