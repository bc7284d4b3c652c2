"""One deployment's pods, each with its poller and its latest report."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from lorakeet.common.catalog import Catalog
from lorakeet.common.routing import Demand
from lorakeet_operator.plan.pods import Pod, ServerPod
from lorakeet_operator.reconcile.pod_client import PodClient
from lorakeet_operator.reconcile.pollers import DesiredPodState, GatewayPoller, PodPoller, ServerPoller
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json

PollerT = TypeVar("PollerT", bound=PodPoller)

_SECONDS_PER_ENTRY = 10e-6
"""Roughly the time that a pod takes to apply one catalog entry."""
_MAX_DEBOUNCE_SECONDS = 1


class PodSet:
    def __init__(self, client: PodClient, enqueue: Callable[[], None]) -> None:
        self.client = client
        self.desired = DesiredPodState()
        self._enqueue = enqueue
        self.servers: list[ServerPod] = []
        self.gateways: list[Pod] = []
        self.debounce_until: float = 0
        """The next reconcile waits until then, to batch changes: each new catalog is parsed whole by every
        pod.
        """
        self._server_pollers: dict[str, ServerPoller] = {}
        self._gateway_pollers: dict[str, GatewayPoller] = {}

    @property
    def all_polled(self) -> bool:
        """Whether every ready pod has been polled once. Until then, statuses cannot be computed."""
        return all(server.report or server.error for server in self.servers if server.ready)

    @property
    def demands(self) -> list[Demand | None]:
        """Each gateway's demand, or None for a ready one that does not answer. Draining ones count too."""
        responses = [
            (poller.pod, None if poller.error else poller.demand) for poller in self._gateway_pollers.values()
        ]
        return [demand for pod, demand in responses if demand or pod.ready]

    def sync(self, bodies: list[Json]) -> None:
        """Starts and stops pollers to match the deployment's Pod objects, and snapshots their reports."""
        pods: dict[str | None, list[Pod]] = defaultdict(list)
        for pod in sorted(map(Pod, bodies), key=lambda pod: pod.name):
            pods[pod.body["metadata"]["labels"].get(names.COMPONENT_LABEL)].append(pod)
        self._sync_pollers(self._server_pollers, ServerPoller, pods["server"], names.PORT)
        self._sync_pollers(self._gateway_pollers, GatewayPoller, pods["gateway"], names.PRIVATE_PORT)
        self.gateways = pods["gateway"]
        self.servers = [
            ServerPod(pod.body, poller.report, poller.reported_at or poller.created_at, poller.error)
            if (poller := self._server_pollers.get(pod.instance_id))
            else ServerPod(pod.body)
            for pod in pods["server"]
        ]
        urls = [url for server in self.servers if not server.terminating and (url := server.url())]
        if urls != self.desired.server_urls:
            self.desired.server_urls = urls
            for gateway in self._gateway_pollers.values():
                gateway.poll_now()

    def push_catalog(self, catalog: Catalog) -> None:
        """Hands the catalog to the pollers, which send it in the background."""
        if catalog.number == self.desired.catalog_number:
            return
        warm: dict[str, set[str]] = defaultdict(set)
        for entry in catalog.adapters:
            for pod in entry.warm_on:
                warm[pod].update(entry.revisions)
        self.desired.warm = warm
        self.desired.catalog_number = catalog.number
        self.desired.catalog_json = catalog.model_dump_json(exclude_defaults=True).encode()
        work = _SECONDS_PER_ENTRY * len(catalog.adapters) * len(self._server_pollers)
        self.debounce_until = time.time() + min(work, _MAX_DEBOUNCE_SECONDS)
        for poller in self._server_pollers.values():
            poller.poll_now()
        key_owners = catalog.tenancy.key_owners() if catalog.tenancy else None
        if key_owners != self.desired.key_owners:
            self.desired.key_owners = key_owners
            for gateway in self._gateway_pollers.values():
                gateway.poll_now()

    def poll_now(self, server: ServerPod) -> None:
        if poller := self._server_pollers.get(server.instance_id):
            poller.poll_now()

    def _sync_pollers(
        self, pollers: dict[str, PollerT], poller_type: type[PollerT], pods: list[Pod], port: int
    ) -> None:
        reachable = {pod.instance_id: (pod, url) for pod in pods if (url := pod.url(port))}
        for removed in pollers.keys() - reachable.keys():
            pollers.pop(removed).close()
        for instance_id, (pod, url) in reachable.items():
            if (poller := pollers.get(instance_id)) is None:
                pollers[instance_id] = poller_type(
                    pod, url, client=self.client, desired=self.desired, enqueue=self._enqueue
                )
            else:
                if pod.ready != poller.pod.ready:
                    poller.poll_now()
                poller.pod = pod
