"""One deployment's pods: a link to each, and what they last said."""

import time
from collections import defaultdict
from typing import TypeVar

from lorakeet.common.catalog import Catalog
from lorakeet.common.routing import Demand
from lorakeet_operator.plan.pods import Pod, Server
from lorakeet_operator.reconcile.pod_client import GatewayPoller, PodClient, PodPoller, ServerPoller
from lorakeet_operator.resources import names
from lorakeet_operator.resources.fields import Json

PollerT = TypeVar("PollerT", bound=PodPoller)

_SECONDS_PER_ENTRY = 10e-6
"""About what a pod spends on each entry of a catalog."""
_MAX_DEBOUNCE_SECONDS = 1


class PodSet:
    def __init__(self, client: PodClient) -> None:
        self.client = client
        self.servers: list[Server] = []
        self.gateways: list[Pod] = []
        self.not_before: float = 0
        """No pass should come sooner: every pod reads every catalog whole, so changes must gather."""
        self._server_pollers: dict[str, ServerPoller] = {}
        self._gateway_pollers: dict[str, GatewayPoller] = {}

    @property
    def all_polled(self) -> bool:
        """Every ready pod has been called once. Until then a new operator knows too little to report."""
        return all(server.report or server.error for server in self.servers if server.ready)

    @property
    def demands(self) -> list[Demand | None]:
        """None for a ready gateway that does not answer. One that is draining counts while it does."""
        answers = [
            (poller.pod, None if poller.error else poller.demand) for poller in self._gateway_pollers.values()
        ]
        return [demand for pod, demand in answers if demand or pod.ready]

    def observe(self, bodies: list[Json]) -> None:
        pods: dict[str | None, list[Pod]] = defaultdict(list)
        for pod in sorted(map(Pod, bodies), key=lambda pod: pod.name):
            pods[pod.body["metadata"]["labels"].get(names.COMPONENT_LABEL)].append(pod)
        self._connect(self._server_pollers, ServerPoller, pods["server"], names.PORT)
        self._connect(self._gateway_pollers, GatewayPoller, pods["gateway"], names.PRIVATE_PORT)
        self.gateways = pods["gateway"]
        self.servers = [
            Server(pod.body, poller.report, poller.reported_at, poller.error)
            if (poller := self._server_pollers.get(pod.instance_id))
            else Server(pod.body)
            for pod in pods["server"]
        ]
        urls = [url for server in self.servers if not server.terminating and (url := server.url())]
        if urls != self.client.server_urls:
            self.client.server_urls = urls
            for gateway in self._gateway_pollers.values():
                gateway.poll_now()

    def publish(self, catalog: Catalog) -> None:
        if catalog.number == self.client.catalog_number:
            return
        warm: dict[str, set[str]] = defaultdict(set)
        for entry in catalog.adapters:
            for pod in entry.warm_on:
                warm[pod].update(entry.revisions)
        self.client.warm = warm
        self.client.catalog_number = catalog.number
        self.client.catalog = catalog.model_dump_json(exclude_defaults=True).encode()
        work = _SECONDS_PER_ENTRY * len(catalog.adapters) * len(self._server_pollers)
        self.not_before = time.time() + min(work, _MAX_DEBOUNCE_SECONDS)
        for poller in self._server_pollers.values():
            poller.poll_now()

    def poll_now(self, server: Server) -> None:
        if poller := self._server_pollers.get(server.instance_id):
            poller.poll_now()

    def _connect(self, pollers: dict[str, PollerT], kind: type[PollerT], pods: list[Pod], port: int) -> None:
        reachable = {pod.instance_id: (pod, url) for pod in pods if (url := pod.url(port))}
        for gone in pollers.keys() - reachable.keys():
            pollers.pop(gone).close()
        for instance_id, (pod, url) in reachable.items():
            if (poller := pollers.get(instance_id)) is None:
                pollers[instance_id] = kind(self.client, pod, url)
            else:
                if pod.ready != poller.pod.ready:
                    poller.poll_now()
                poller.pod = pod
