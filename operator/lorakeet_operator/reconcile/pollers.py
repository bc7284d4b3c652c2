"""One background task for each pod, which pushes the desired state to it and reads its report.

A reconcile never waits for a pod: it reads what the pollers last heard. So a pod that hangs delays no other.
"""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from lorakeet.common.catalog import Report
from lorakeet.common.routing import Demand, Pods
from lorakeet_operator.plan.pods import Pod, revisions_in_memory
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.pod_client import PodClient, PodError

_MIN_INTERVAL_SECONDS = 0.1


@dataclass
class DesiredPodState:
    """What one deployment's pollers push to their pods. Reconciles update it in place."""

    poll_seconds: float = 1
    catalog_number: int = 0
    catalog_json: bytes = field(default=b"", repr=False)
    warm: Mapping[str, set[str]] = field(default_factory=dict)
    """The revisions that each server pod should keep in memory."""
    server_urls: list[str] = field(default_factory=list)
    """For gateways."""
    key_owners: dict[str, str] | None = field(default=None, repr=False)
    """For gateways, where there are tenants."""


class PodPoller(ABC):
    """Polls one pod, and enqueues a reconcile when its response changes.

    The interval is 0.1 s after a change, and doubles up to `poll_seconds` while nothing changes.
    """

    def __init__(
        self, pod: Pod, url: str, *, client: PodClient, desired: DesiredPodState, enqueue: Callable[[], None]
    ) -> None:
        self.pod = pod
        self.error: str | None = None
        self.created_at = time.time()
        self._url = url
        self._client = client
        self._desired = desired
        self._enqueue = enqueue
        self._poll_requested = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def poll_now(self) -> None:
        self._poll_requested.set()

    def close(self) -> None:
        self._task.cancel()

    @abstractmethod
    async def _poll(self) -> object:
        """Calls the pod. Returns the part of its response whose change needs a reconcile."""

    async def _run(self) -> None:
        previous: object = None
        interval = _MIN_INTERVAL_SECONDS
        while True:
            self._poll_requested.clear()
            try:
                summary, self.error = await self._poll(), None
            except PodError as error:
                summary = self.error = str(error)
                if self.pod.ready:
                    metrics.ERRORS.labels("pod").inc()
            if summary != previous:
                previous, interval = summary, _MIN_INTERVAL_SECONDS
                self._enqueue()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._poll_requested.wait()
            interval = min(2 * interval, self._desired.poll_seconds)


class ServerPoller(PodPoller):
    """Reads a server's report, and sends it the catalog whenever it has an older one."""

    report: Report | None = None
    reported_at: float | None = None

    async def _poll(self) -> object:
        if self.report is None or self.error or not self._is_outdated(self.report):
            self.report = await self._client.call("GET", f"{self._url}/admin/report", Report)
        if self._is_outdated(self.report):
            self.report = await self._client.call(
                "PUT", f"{self._url}/admin/catalog", Report, body=self._desired.catalog_json
            )
        report, self.reported_at = self.report, time.time()
        # Only warm adapters count. Those loaded on demand change constantly, and can wait for a resync.
        warm = revisions_in_memory(report) & self._desired.warm.get(self.pod.name, set())
        return report.catalog_number, report.model, report.failed, report.failed_by_tenant, warm

    def _is_outdated(self, report: Report) -> bool:
        return (report.catalog_number or 0) < self._desired.catalog_number


class GatewayPoller(PodPoller):
    """Sends a gateway the servers' URLs, and reads how many requests it is holding."""

    demand: Demand | None = None

    async def _poll(self) -> object:
        pods = Pods(urls=self._desired.server_urls, key_owners=self._desired.key_owners)
        self.demand = await self._client.call(
            "PUT", f"{self._url}/admin/pods", Demand, body=pods.model_dump_json().encode()
        )
        return self.demand.held > 0
